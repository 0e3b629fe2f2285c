"""Merge adapters into the weights that they adapt. Internal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.matmul import LowRank
from mindspeed_mm.parallel.parameters.weights import weights_of
from mindspeed_mm.parallel.partition import Span

from ._adding import refuse_fsdp
from ._formats import PEFT_CONFIG
from ._layers import layers_of
from .adapters import adapters_of, detach, full_term, merged_weight


@torch.no_grad()
def merge_lora(model: nn.Module) -> list[str]:
    """Add each adapter into its layer's weight, and remove the adapter.

    Call it on every rank. It refuses a model under FSDP, and an adapted weight that is tied.

    Args:
        model: a model in any layout. It is changed in place.

    Returns:
        The names of the layers that had an adapter.
    """
    refuse_fsdp(model, "Save a checkpoint, and load it into a model without FSDP to merge.")
    adapted: list[Any] = [layer for layer in layers_of(model) if layer.adapters]
    tied = {id(weight.parameter) for weight in weights_of(model) if len(weight.owners) > 1}
    if shared := [layer.name for layer in adapted if id(layer.weight) in tied]:
        raise ValueError(
            f"The weight of {shared[0]!r} is tied to another layer, which merging would change "
            "too. Give it a copy of its own first, or leave it out of the targets."
        )
    computed = [
        x.name for x in adapted if x.attribute not in x.module._parameters | x.module._buffers
    ]
    if computed:
        raise ValueError(
            f"The weight of {computed[0]!r} is computed from other parameters, as by weight_norm "
            "or prune, so the merge would be lost. Remove that first."
        )
    for layer in adapted:
        layer.weight.copy_(merged_weight(layer.weight, layer.adapter.low_rank()))
    for module in {layer.module for layer in adapted}:
        detach(module)
        module.holds_merged_adapter = True
    for module in model.modules():
        vars(module).pop("saved_with_adapter", None)
    return [layer.name for layer in adapted]


def merges(model: nn.Module) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return, by a weight's name, what adds its adapters to the full weight. A collective."""

    def merge(terms: list[tuple[Span, LowRank]], weight: Tensor) -> Tensor:
        merged = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        for rows, term in terms:
            rows.of(merged, -2).copy_(merged_weight(rows.of(merged, -2), term))
        return merged

    return {
        f"{layer.plain}.{layer.attribute}": partial(
            merge, [(a.rows, full_term(a)) for a in adapters]
        )
        for layer in layers_of(model)
        if (adapters := layer.adapters)
    }


def claim_for_merged(model: nn.Module, folder: Path) -> None:
    """Keep weights with merged adapters, and an adapter, out of one folder."""
    if any(adapters_of(m) or "holds_merged_adapter" in vars(m) for m in model.modules()):
        if (folder / PEFT_CONFIG).exists():
            raise applied_twice(folder)
        vars(model).setdefault("_merged_into", set()).add(folder.resolve())


def applied_twice(folder: Path) -> ValueError:
    return ValueError(
        f"{folder} would hold both an adapter and weights with a merged adapter, and transformers "
        "would add the one to the other. Give each a folder of its own."
    )
