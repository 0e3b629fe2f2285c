"""Every private name of FSDP2 that we use, each with its reason.

FSDP2 manages a module, its unit, as one or more groups of parameters. A group has a record for each
parameter. The record holds this rank's piece, which is a DTensor, and a gathered copy for the time
of a pass. None of this is public. Other files pass groups and records on without looking inside.

Internal.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Any

from torch import Tensor, nn

# The only way from a submodule to the unit that manages it.
from torch.distributed._composable_state import _module_state_mapping

ParamGroup = Any
Record = Any


# Units


def is_unit(module: nn.Module) -> bool:
    """Say whether FSDP gathers this module, without paying for the import of FSDP."""
    return hasattr(module, "set_reshard_after_forward")


def is_managed(module: nn.Module) -> bool:
    """Say whether the module is a unit or lies inside one. FSDP sets this flag for the compiler."""
    return getattr(module, "_is_fsdp_managed_module", False)


def groups_of(unit: Any) -> list[ParamGroup]:
    """Return the groups of one unit, which only its private state lists."""
    return _groups_of_state(unit._get_fsdp_state())


def all_groups() -> list[ParamGroup]:
    """Return the groups of all units in this process, since a submodule does not know its unit."""
    units: list[Any] = list(_module_state_mapping)
    states = [unit._get_fsdp_state() for unit in units if hasattr(unit, "_get_fsdp_state")]
    return [group for state in dict.fromkeys(states) for group in _groups_of_state(state)]


def _groups_of_state(state: Any) -> list[ParamGroup]:
    """Older torch has one group for each unit, and newer torch a list."""
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if hasattr(group, "fsdp_params")]


def finish_backward(unit: Any) -> None:
    """Reduce the gradients that FSDP holds back. The public way needs another backward pass."""
    state = unit._get_fsdp_state()
    shared = state._state_ctx
    groups = [group for each in shared.all_states for group in _groups_of_state(each)]
    switches = [(g, name) for g in groups for name in ("reduce_grads", "all_reduce_grads")]
    switches += [(shared, "is_last_backward")]
    before = [getattr(*switch) for switch in switches]
    for switch in switches:
        setattr(*switch, True)
    state._root_post_backward_final_callback()
    for switch, value in zip(switches, before, strict=True):
        setattr(*switch, value)


# Groups


class Step(Enum):
    """The methods of a group that `intercept` takes."""

    INITIALIZE = "lazy_init"
    START_GATHER = "unshard"
    WAIT_FOR_GATHER = "wait_for_unshard"
    AFTER_FORWARD = "post_forward"
    AFTER_BACKWARD = "post_backward"
    FREE_COPIES = "_to_sharded"
    RECORD_ORDER = "_record_post_forward"
    PREFETCH_IN_BACKWARD = "_backward_prefetch"


def intercept(group: ParamGroup, step: Step, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(method, ...)` in place of a method of the group. FSDP has no hooks for them."""
    setattr(group, step.value, partial(wrapper, getattr(group, step.value)))


def records_of(group: ParamGroup) -> list[Record]:
    return group.fsdp_params


def is_idle(group: ParamGroup) -> bool:
    """Say whether no pass runs. Only that tells a user's `unshard()` from FSDP's own."""
    return group._training_state.name == "IDLE"


def is_starting_backward(group: ParamGroup) -> bool:
    """Say whether the group's backward pass has begun, and its gradients are not reduced yet."""
    return group._training_state.name == "PRE_BACKWARD"


def is_computing(group: ParamGroup) -> bool:
    """Say whether FSDP will still collect a gradient from the gathered copies."""
    return group._training_state.name in ("FORWARD", "PRE_BACKWARD")


def is_gathered(group: ParamGroup) -> bool:
    """Say whether the gathered copies hold memory. No public call tells."""
    return group.is_unsharded


def reduces_gradients(group: ParamGroup) -> bool:
    """Return the value of `set_requires_gradient_sync`, which has no getter."""
    return group.reduce_grads


def gather(group: ParamGroup) -> None:
    """Do the unit's `unshard()` for one group."""
    group.unshard()
    group.wait_for_unshard()


def drop_prefetched(group: ParamGroup) -> None:
    """Finish an all-gather that nothing has waited for, and free its result."""
    if group._all_gather_result is not None:
        group.wait_for_unshard()
        free_copies(group)


def prefetch_in_backward(group: ParamGroup) -> None:
    """Start the group's all-gather. The public way would replace FSDP's own prefetching."""
    group._prefetch_unshard(group, "backward")


def reshard(group: ParamGroup) -> None:
    """Do the unit's `reshard()` for one group."""
    group.reshard()


def free_copies(group: ParamGroup) -> None:
    """Go back to the pieces. After a forward pass, `reshard` may keep the copies or their parts."""
    group._to_sharded()


def lacks_dtypes(group: ParamGroup) -> bool:
    """Say whether the group was frozen when FSDP chose its dtypes, which it does only once."""
    return group._orig_dtype is None


def choose_dtypes(group: ParamGroup) -> None:
    group._init_mp_dtypes()


# Records


def piece_of(record: Record) -> nn.Parameter:
    """Return the parameter that an optimizer updates, whichever form the module shows now."""
    return record.sharded_param


def copy_of(record: Record) -> Any:
    """Return the gathered copy, or None before the first all-gather."""
    return getattr(record, "_unsharded_param", None)


def is_form_of(record: Record, parameter: Tensor) -> bool:
    """Say whether this is the piece, the gathered copy, or the part that is kept within a node."""
    names = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
    return any(parameter is getattr(record, name, None) for name in names)


def owners_of(record: Record) -> list[tuple[nn.Module, str]]:
    """Return each module in which FSDP swaps the parameter, with its name there."""
    info = record._module_info
    tied = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *tied]


def holds_gradient(record: Record) -> bool:
    """Say whether there is a gradient that FSDP has not reduced. The piece does not show it."""
    copy, accumulated = copy_of(record), record.unsharded_accumulated_grad
    return copy is not None and not (copy.grad is None and accumulated is None)


def never_free_copy(record: Record) -> None:
    """Keep the gathered copy's memory from now on, wherever FSDP would free it."""
    record.free_unsharded_param = lambda: None


def wait_for_gradient(group: ParamGroup, record: Record) -> None:
    """FSDP adds to the gradient on a stream of its own, and may be copying it to the host."""
    group._wait_for_post_backward()
    if record.grad_offload_event is not None:
        record.grad_offload_event.synchronize()


def keeps_piece(record: Record) -> bool:
    """Say whether a `keeping_piece` block is open."""
    return "reset_sharded_param" in vars(record)


@contextmanager
def keeping_piece(record: Record) -> Iterator[None]:
    """After `load_state_dict` and `to`, FSDP would adopt whatever it finds in the module."""
    record.reset_sharded_param = lambda: None
    try:
        yield
    finally:
        del record.reset_sharded_param


# DTensor


def local_tensor(dtensor: Any) -> Tensor:
    """Return the stored tensor itself. Under autograd, `to_local()` returns a new view of it."""
    return dtensor._local_tensor


def forget_meshes() -> None:
    """Empty DTensor's cache, which would give new tensors an equal mesh whose groups are closed."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # older torch
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
