"""A sharded model's tensors, put together again."""

from __future__ import annotations

from torch import Tensor, nn

from ._model import ModelState


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that `model` would have on one device, on every rank. A collective.

    As in `state_dict()`, a tensor that no rank had to send may share the model's memory.
    """
    state = ModelState(model)
    whole = {held: held.gather() for held in state.aliases()}
    return {name: whole[held] for name, held in state.tensors.items()}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return the whole gradient of each parameter that has one, on every rank. A collective.

    Call `reduce_gradients` first. A tied weight is listed once, as in `named_parameters()`.
    """
    return {
        names[0]: held.like(held.tensor.grad).gather()
        for held, names in ModelState(model).aliases().items()
        if held.tensor.is_leaf and held.tensor.grad is not None
    }
