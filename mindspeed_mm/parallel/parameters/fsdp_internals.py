"""Where FSDP2 alone would differ from one device. That takes its private names. Internal."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ._fsdp_copies import GatheredCopies, wrap
from .parameter_state import state_of


def is_unit(module: nn.Module) -> bool:
    """Say whether FSDP gathers this module, without paying for the import of FSDP."""
    return hasattr(module, "set_reshard_after_forward")


def adapt_unit(unit: Any) -> None:
    """Make a module that has just been sharded behave as one device's would."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # newer torch
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    for group in _groups(unit):
        for name in ("lazy_init", "unshard", "wait_for_unshard"):
            wrap(group, name, _outside_inference_mode)
        wrap(group, "post_backward", partial(_with_zeros, group))
        wrap(group, "post_backward", partial(_keeping_weights, group))
        GatheredCopies(unit, group)


def finish_reduction(model: nn.Module) -> None:
    """Reduce the gradients that FSDP holds back after `set_requires_gradient_sync(False)`."""
    for unit in filter(is_unit, model.modules()):
        if not any(_holds_gradient(each) for group in _groups(unit) for each in group.fsdp_params):
            continue
        state = unit._get_fsdp_state()  # type: ignore[operator]
        shared = state._state_ctx
        groups = [group for each in shared.all_states for group in groups_of_state(each)]
        switches = [(g, name) for g in groups for name in ("reduce_grads", "all_reduce_grads")]
        switches += [(shared, "is_last_backward")]
        before = [getattr(*switch) for switch in switches]
        for switch in switches:
            setattr(*switch, True)
        state._root_post_backward_final_callback()
        for switch, value in zip(switches, before, strict=True):
            setattr(*switch, value)


def forget_meshes() -> None:
    """Empty DTensor's cache, which would give new tensors an equal mesh whose groups are closed."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # older torch
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


def _with_zeros(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    """Send zeros for a parameter that this rank did not use, as others may have.

    Older torch has no switch for it. Newer torch makes its zeros in the dtype of the parameter, and
    then refuses to send them beside gradients that it has accumulated in a wider one.
    """
    for each in group.fsdp_params:
        whole, state = getattr(each, "_unsharded_param", None), state_of(each.sharded_param)
        if whole is not None and whole.requires_grad and whole.grad is None:
            if each.sharded_param.grad is None and not _holds_gradient(each):
                state.is_placeholder = True
            whole.grad = torch.zeros_like(whole)
        state.is_held_back = not group.reduce_grads and _holds_gradient(each)
    if group._orig_dtype is None and any(map(_holds_gradient, group.fsdp_params)):
        group._init_mp_dtypes()  # the whole group was frozen when FSDP chose them
    post_backward(*args)


def _keeping_weights(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    """Under `create_graph`, a gradient's graph reads the weights, and FSDP cannot know when."""
    if torch.is_grad_enabled():
        for each in group.fsdp_params:
            each.free_unsharded_param = lambda: None
    post_backward(*args)


def _outside_inference_mode(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """FSDP keeps the tensors that it makes in its first pass, and training must use them later."""
    if not torch.is_inference_mode_enabled():
        return method(*args, **kwargs)
    with torch.inference_mode(False), torch.no_grad():
        return method(*args, **kwargs)


def _holds_gradient(fsdp_param: Any) -> bool:
    whole = getattr(fsdp_param, "_unsharded_param", None)
    accumulated = fsdp_param.unsharded_accumulated_grad
    return whole is not None and not (whole.grad is None and accumulated is None)


def _groups(unit: Any) -> list[Any]:
    return groups_of_state(unit._get_fsdp_state())


def groups_of_state(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if hasattr(group, "fsdp_params")]
