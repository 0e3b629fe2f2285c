"""Gather the full tensors of a sharded model."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results

from .model_state import ModelState


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that `model` would have on one device, on every rank.

    All ranks must call it. It undoes both tensor parallelism and FSDP, so each rank needs memory
    for the full model. The keys have no prefix from DDP or `torch.compile`. As in `state_dict()`, a
    tensor that is not sharded may share its memory with the model.
    """
    state = ModelState(model)
    full = {held: held.gather() for held in state.aliases()}
    return {name: full[held] for name, held in state.tensors.items() if name not in state.settings}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return the full gradient of each parameter that has one, by name, on every rank.

    All ranks must call it, after `reduce_gradients`. The names are those of `full_state_dict`. A
    tied weight is listed once, as in `named_parameters()`.
    """
    tensors = {names[0]: held for held, names in ModelState(model).aliases().items()}
    grads = {name: held.tensor.grad for name, held in tensors.items() if held.tensor.is_leaf}
    present = {name for name, grad in grads.items() if grad is not None}
    if any(held.shard and held.shard.group.size > 1 for held in tensors.values()):
        # A rank whose shard is empty may have no gradient, but must take part.
        present = present.union(
            *gather_results(context_of(model).groups.layers_host, lambda: [*present])
        )
    full = {}
    for name, held in tensors.items():
        if name in present:
            grad = grads[name]
            full[name] = held.like(torch.zeros_like(held.tensor) if grad is None else grad).gather()
    return full
