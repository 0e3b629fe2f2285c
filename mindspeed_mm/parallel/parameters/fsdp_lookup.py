"""From a parameter in a module to the piece that FSDP2 stores of it.

A module shows either that piece or a gathered copy, depending on the moment.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from . import fsdp_internals as fsdp
from .fsdp_internals import ParamGroup, Record
from .parameter_state import state_of
from .pieces import is_fully_sharded


def differentiable(owner: nn.Module, parameter: Tensor) -> Tensor:
    """Return the form of `parameter` whose gradient is sure to reach FSDP's piece.

    That is the gathered copy while its unit runs, and the piece itself at other times.
    """
    if not fsdp.is_managed(owner) or torch.compiler.is_compiling():
        return parameter
    for group, record in _records({owner}):
        if not fsdp.is_form_of(record, parameter):
            continue
        piece: Tensor = fsdp.piece_of(record)
        if fsdp.is_computing(group) and not is_fully_sharded(parameter):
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
    managed = set(filter(fsdp.is_managed, model.modules()))
    found = [(group, record) for group, record in _records(managed) if not fsdp.keeps_piece(record)]
    with ExitStack() as stack:
        for group, record in found:
            fsdp.reshard(group)
            stack.enter_context(fsdp.keeping_piece(record))
        yield


def _records(owners: set[nn.Module]) -> Iterator[tuple[ParamGroup, Record]]:
    """Yield FSDP's group and record of each parameter of `owners` that it manages."""
    for group in fsdp.all_groups() if owners else ():
        for record in fsdp.records_of(group):
            if any(module in owners for module, _ in fsdp.owners_of(record)):
                yield group, record


def _wait_for_fsdp(group: ParamGroup, record: Record, _: Tensor) -> None:
    fsdp.wait_for_gradient(group, record)
