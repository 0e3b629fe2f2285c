"""From a parameter to FSDP2's record of it.

FSDP2 shows either its piece of a parameter or a gathered copy, and has no public way from one to
the other, or from a submodule to the unit that manages it. Those private calls are in this file.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping

from .fsdp_internals import groups_of_state
from .parameter_state import state_of
from .pieces import is_fully_sharded


def differentiable(owner: nn.Module, parameter: Tensor) -> Tensor:
    """Return the form of `parameter` whose gradient is sure to reach FSDP's piece.

    That is the gathered copy while its unit runs, and the piece itself at other times.
    """
    if not _is_managed(owner) or torch.compiler.is_compiling():
        return parameter
    for group, record in _records({owner}):
        if not any(parameter is form for form in _forms(record)):
            continue
        piece = record.sharded_param
        runs = group._training_state.name in ("FORWARD", "PRE_BACKWARD")
        if runs and not is_fully_sharded(parameter):
            return parameter.to(piece.dtype, copy=True)  # FSDP frees its copy after forward
        if piece.requires_grad and torch.is_grad_enabled():
            state_of(piece).watch(piece)  # its gradient is then more than FSDP's zeros
            piece = piece.view_as(piece)
            piece.register_hook(partial(_wait_for_fsdp, group, record))
        return piece
    return parameter


@contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """Show FSDP's pieces in `model`, and let other tensors stand in for them during the block."""
    managed = set(filter(_is_managed, model.modules()))
    found = [pair for pair in _records(managed) if "reset_sharded_param" not in vars(pair[1])]
    for group, record in found:
        group.reshard()
        # After `load_state_dict` and `to`, FSDP would adopt whatever it finds in the module.
        record.reset_sharded_param = lambda: None
    try:
        yield
    finally:
        for _, record in found:
            del record.reset_sharded_param


def _is_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def _records(owners: set[nn.Module]) -> Iterator[tuple[Any, Any]]:
    """Yield FSDP's group and record of each parameter of `owners` that it manages."""
    units = list(_module_state_mapping) if owners else []
    states = [unit._get_fsdp_state() for unit in units if hasattr(unit, "_get_fsdp_state")]  # type: ignore[operator]
    for state in dict.fromkeys(states):
        for group in groups_of_state(state):
            for record in group.fsdp_params:
                place = record._module_info
                if place.module in owners or not owners.isdisjoint(place.shared_modules):
                    yield group, record


def _forms(record: Any) -> list[Tensor | None]:
    names = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
    return [getattr(record, name, None) for name in names]


def _wait_for_fsdp(group: Any, record: Any, _: Tensor) -> None:
    """FSDP adds to the same gradient on a stream of its own, and may be copying it to the host."""
    group._wait_for_post_backward()
    if record.grad_offload_event is not None:
        record.grad_offload_event.synchronize()
