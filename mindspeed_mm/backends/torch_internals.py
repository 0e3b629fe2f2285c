"""Every private name of torch that we use, each with its reason.

Three kinds stand elsewhere. Operators whose names begin with an underscore are called by the code
that needs them, such as the attention kernels. So are the plain containers of a module
(`_parameters`, `_buffers`, `_modules`), and a state dict's `_metadata`. FSDP's own state is read in
`fsdp_internals`.

`make test-oldest` checks all of them on the oldest supported torch.

Internal.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Fake tensors, on which the planner traces a model, have no public interface.
from torch._guards import active_fake_mode as active_fake_mode
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.autograd import forward_ad

# The only all-to-all with sizes that torch.compile can differentiate.
from torch.distributed._functional_collectives import (
    all_to_all_single_autograd as all_to_all_single_autograd,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules import module as torch_module

# All batch norms have this base class, and no public one.
from torch.nn.modules.batchnorm import _BatchNorm

# DDP's search for the tensors in a model's output. It also looks into dataclasses.
from torch.nn.parallel.distributed import _find_tensors

# Nested containers of tensors. transformers registers its outputs with this module.
from torch.utils import _pytree

# The way to see each operator below autograd.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

BatchNorm = _BatchNorm
find_tensors, pytree = _find_tensors, _pytree

# The public decorator would import the compiler at once, which takes a second.
not_compiled = torch._disable_dynamo

# torch_npu's transfer_to_npu wraps the public names in functions that end a compiled graph.
is_autocast_enabled = torch._C.is_autocast_enabled
get_autocast_dtype = torch._C.get_autocast_dtype

# A view that autograd takes for a tensor of its own, as it does a matmul's result. Its base must
# not be used again. FSDP warns of a module that returns an ordinary view.
unsafe_view = torch.ops.aten._unsafe_view

# Contexts without the caller's transforms, modes or overrides. torch has no public ones.
without_functorch = torch._C._DisableFuncTorch
without_dispatch_modes = torch._C._DisableTorchDispatch
without_overrides = torch._C.DisableTorchFunction

# torch has no public way to ask any of the following.
is_profiling = torch.autograd._profiler_enabled
in_functorch_transform = torch._C._are_functorch_transforms_active
will_backward_run = torch._C._will_engine_execute_node

_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def in_backward() -> bool:
    """Say whether a backward pass is running, in which a forward call is a recomputation."""
    return torch._C._current_graph_task_id() != -1


def in_forward_mode() -> bool:
    """Say whether forward-mode autograd is active."""
    return forward_ad._current_level >= 0


def in_custom_function() -> bool:
    """Say whether the forward of an `autograd.Function` may be running. It turns this mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def current_saver() -> object:
    """Return the hook that takes the tensors saved for backward. Each checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def has_hooks(module: nn.Module) -> bool:
    """Say whether a call of the module runs a hook, its own or a global one."""
    return any(
        getattr(module, f"_{kind}") or getattr(torch_module, f"_global_{kind}") for kind in _HOOKS
    )


def is_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable


def open_groups() -> list[dist.ProcessGroup]:
    """Return all process groups of this process, also those that others have made."""
    return list(dist.distributed_c10d._world.pg_map)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def group_maker() -> tuple[Any, str]:
    """Return the module and the name of the function through which every process group is made."""
    return dist.distributed_c10d, "_new_process_group_helper"


def fake_store() -> dist.Store:
    """Return a store for the "fake" back end, which importing it registers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def forget_default_device() -> None:
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.9's get_default_device raises


def reset_compiler() -> None:
    """Do `torch.compiler.reset` if anything was compiled. It is too slow to call in any case."""
    if "torch._dynamo" in sys.modules and any(torch._dynamo.utils.counters.values()):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()


def allowing_recompilation(most: int) -> AbstractContextManager[Any]:
    """Let a compiled function have more graphs. torch 2.9 has only this process-wide setting."""
    from torch._dynamo import config

    return config.patch(recompile_limit=max(most, config.recompile_limit))


def event_names(profiler: Any) -> list[str]:
    """Name what was started, in order. The public `events()` builds a tree, which is slow."""
    events = profiler.profiler.kineto_results.events()
    return [event.name() for event in sorted(events, key=lambda event: event.start_ns())]


def version_of(tensor: Tensor) -> int:
    """Return the count of the writes in place to a tensor and its views."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that a view was taken from. Any other tensor is its own base."""
    return tensor if tensor._base is None else tensor._base


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the stored values. The public `values()` refuses a tensor that is not coalesced."""
    return tensor._values()


def has_gradient_hook(tensor: Tensor, hook: object) -> bool:
    """Say whether a hook is registered. A copy of a tensor has our records, but not its hooks."""
    return hook in (tensor._backward_hooks or {}).values()


def has_forward_pre_hook(module: nn.Module, hook: object) -> bool:
    """Say whether a hook is registered. torch has no public list of a module's hooks."""
    return hook in module._forward_pre_hooks.values()


def has_state_dict_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._state_dict_hooks.values()


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Say whether a buffer is in the state dict, without running the hooks of `state_dict()`."""
    return buffer not in module._non_persistent_buffers_set


def mark_constant(function: Any) -> None:
    """Do `torch.compiler.assume_constant_result`, whose import of the compiler takes a second."""
    function._dynamo_marked_constant = True


def unwrapped_operator(operator: Any) -> Any:
    """Skip the Python wrapper, which searches the arguments for fake objects on every call."""
    return getattr(operator, "_op", operator)


def sequence_number(node: Any) -> int:
    """Return the priority of an autograd node. Backward runs the highest number first."""
    return node._sequence_nr()


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def function_of(node: Any) -> type | None:
    """Return the `autograd.Function` that has made a node, or None for a built-in operator."""
    return getattr(node, "_forward_cls", None)


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queue a call for the end of the running backward pass. No public hook runs that late."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def ddp_parameters(wrapper: Any) -> list[nn.Parameter]:
    """Return the parameters that a DDP wrapper does not ignore."""
    return wrapper._module_parameters


def ddp_ignores(model: nn.Module, name: str) -> bool:
    """Say whether `hide_from_ddp` was given this name."""
    return name in getattr(model, "_ddp_params_and_buffers_to_ignore", ())


def hide_from_ddp(model: nn.Module, names: list[str]) -> None:
    """Keep DDP from broadcasting or averaging these tensors. It has no argument for that."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def devices_of(group: dist.ProcessGroup) -> list[torch.device]:
    """Return the types of device for which a process group has a back end."""
    return group._device_types


def library_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the object of gloo, NCCL or HCCL behind a process group."""
    return group._get_backend(device)


def collectives_started(library: Any) -> int:
    """Return the count that a `library_of` keeps anyway, so that we need not count calls."""
    return library._get_sequence_number_for_group()


def timeout_of(library: Any) -> timedelta | None:
    return getattr(getattr(library, "options", None), "_timeout", None)


def classes_that_hold_groups() -> list[type]:
    """Return torch's classes whose objects keep a destroyed process group alive."""
    classes: list[type] = [DeviceMesh, nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_common"):
        classes.append(fsdp.DataParallelMeshInfo)
    return classes


def tables_of_groups(holder: object) -> tuple[dict[Any, Any], ...]:
    """Return the dicts in which such an object may hold groups. A mesh has one of its own."""
    return vars(holder), vars(holder).get("_pg_registry", {})
