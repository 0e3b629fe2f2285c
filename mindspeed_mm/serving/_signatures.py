"""Serve a model by the signature in its family's spec."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models.registry import spec_of

from ._tensors import TensorSpec


def known_call(
    model: Any, names: Sequence[str] | None, max_batch_size: int | None
) -> tuple[Callable[..., Any], dict[str, TensorSpec], int | None]:
    """Return a model as a function of float32 tensors, with its inputs and its batch size."""
    spec = spec_of(type(model))
    if spec is None or spec.signature is None:
        raise ValueError(
            f"The inputs of a {type(model).__name__} are not known. Describe them in inputs=, with "
            "examples or TensorSpecs, or pass a language model inside an InferenceEngine. For a "
            "family of your own, give its ModelSpec a signature."
        )
    signature = spec.signature(model.config)
    inputs = signature.inputs
    if max_batch_size is not None and (max_batch_size > 0) != signature.batched:
        wanted = "1 or more" if signature.batched else "0, as each request runs alone"
        raise ValueError(
            f"max_batch_size={max_batch_size}, but for {spec.name} it must be {wanted}."
        )
    names = names or [f"input_{index}" for index in range(len(inputs))]
    if len(names) != len(inputs) or len(set(names)) < len(names):
        raise ValueError(f"Give one name for each of {', '.join(inputs)}, not {list(names)}.")

    def forward(*tensors: Tensor | None) -> list[Tensor]:
        request = {
            key: x.to(model.dtype) if x is not None and wanted.cast else x
            for (key, wanted), x in zip(inputs.items(), tensors, strict=True)
        }
        return [_widened(x) for x in _tensors_in(model(**signature.prepare(request)))]

    specs = (TensorSpec(each.datatype, each.shape, each.optional) for each in inputs.values())
    return forward, dict(zip(names, specs, strict=True)), max_batch_size if signature.batched else 0


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    values = output.values() if isinstance(output, Mapping) else output
    return [x for x in values if x is not None]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
