"""What FSDP2 and DTensor need from us, in ways that differ between versions of torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def reduce_unused_parameters(unit: Any) -> None:
    """Make `unit` send zeros for a parameter that this rank did not use, as others may have.

    Older torch has no switch for it. Newer torch makes its zeros in the dtype of the parameter, and
    then refuses to send them beside gradients that it has accumulated in a wider one.
    """
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    state = unit._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
        if hasattr(group, "fsdp_params"):
            group.post_backward = partial(_with_zeros, group.fsdp_params, group.post_backward)


def _with_zeros(fsdp_params: list[Any], post_backward: Callable[..., None], *args: Any) -> None:
    for each in fsdp_params:
        whole = getattr(each, "_unsharded_param", None)
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*args)


def forget_meshes() -> None:
    """Empty DTensor's cache, which would give new tensors an equal mesh whose groups are closed."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # older torch
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
