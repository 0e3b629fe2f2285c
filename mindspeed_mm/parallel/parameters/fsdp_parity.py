"""Correct FSDP2 where it would give other results than one device. Internal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from mindspeed_mm.backends.torch_internals import in_backward, not_compiled

from . import fsdp_internals as fsdp
from ._fsdp_copies import GatheredCopies
from .fsdp_internals import ParamGroup, Step
from .parameter_state import state_of


def adapt_unit(unit: Any) -> None:
    """Make a module that has just been sharded behave as one device's would."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # newer torch
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    for group in fsdp.groups_of(unit):
        for step in (Step.INITIALIZE, Step.START_GATHER, Step.WAIT_FOR_GATHER):
            fsdp.intercept(group, step, _outside_inference_mode)
        fsdp.intercept(group, Step.AFTER_BACKWARD, partial(_with_zeros, group))
        fsdp.intercept(group, Step.AFTER_BACKWARD, partial(_keeping_weights, group))
        GatheredCopies(unit, group)


def leave_out_of_order(experts: Any) -> None:
    """Keep a unit of experts out of the order by which FSDP prefetches in backward.

    A rank without experts lacks it, and would gather the next block at another point than the rest.
    """
    for group in fsdp.groups_of(experts):
        fsdp.intercept(group, Step.RECORD_ORDER, lambda record: None)


def prefetch_with(block: Any, experts: Any) -> None:
    """Start to gather a block's experts whenever the block starts, in forward and in backward."""

    def prefetch_experts_first(prefetch_next_block: Callable[[], None]) -> None:
        for group in fsdp.groups_of(experts):
            fsdp.prefetch_in_backward(group)
        prefetch_next_block()

    @not_compiled
    def drop_if_unused(*_: Any) -> None:
        """A block may skip its experts. The next pass would get the weights of this one."""
        if not in_backward():
            for group in fsdp.groups_of(experts):
                fsdp.drop_prefetched(group)

    block.set_modules_to_forward_prefetch([experts])
    block.register_forward_hook(drop_if_unused, always_call=True)
    for group in fsdp.groups_of(block):
        fsdp.intercept(group, Step.PREFETCH_IN_BACKWARD, prefetch_experts_first)


def finish_reduction(model: nn.Module) -> None:
    """Reduce the gradients that FSDP holds back after `set_requires_gradient_sync(False)`."""
    for unit in filter(fsdp.is_unit, model.modules()):
        if any(map(_holds_gradients, fsdp.groups_of(unit))):
            fsdp.finish_backward(unit)


def _with_zeros(group: ParamGroup, post_backward: Callable[..., None], *args: Any) -> None:
    """Send zeros for a parameter that this rank did not use, as others may have.

    Older torch has no switch for it. Newer torch makes its zeros in the dtype of the parameter, and
    then refuses to send them together with gradients that it has accumulated in a wider one.
    """
    for record in fsdp.records_of(group):
        piece, copy = fsdp.piece_of(record), fsdp.copy_of(record)
        state = state_of(piece)
        if copy is not None and copy.requires_grad and copy.grad is None:
            if piece.grad is None and not fsdp.holds_gradient(record):
                state.is_placeholder = True
            copy.grad = torch.zeros_like(copy)
        state.is_held_back = not fsdp.reduces_gradients(group) and fsdp.holds_gradient(record)
    if fsdp.lacks_dtypes(group) and _holds_gradients(group):
        fsdp.choose_dtypes(group)
    post_backward(*args)


def _keeping_weights(group: ParamGroup, post_backward: Callable[..., None], *args: Any) -> None:
    """Under `create_graph`, a gradient's graph reads the weights, and FSDP cannot know when."""
    if torch.is_grad_enabled():
        for record in fsdp.records_of(group):
            fsdp.never_free_copy(record)
    post_backward(*args)


def _outside_inference_mode(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """FSDP keeps the tensors that it makes in its first pass, and training must use them later."""
    if not torch.is_inference_mode_enabled():
        return method(*args, **kwargs)
    with torch.inference_mode(False), torch.no_grad():
        return method(*args, **kwargs)


def _holds_gradients(group: ParamGroup) -> bool:
    return any(map(fsdp.holds_gradient, fsdp.records_of(group)))
