"""Every private name of torch that we use, each with its reason.

Two kinds stand elsewhere. Operators whose names begin with an underscore are called by the code
that needs them, such as the attention kernels. FSDP's own state is read in `fsdp_internals`.
`make test-oldest` checks all of them on the oldest supported torch.

Internal.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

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
