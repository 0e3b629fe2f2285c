"""Count what one rank asks of a GPU and of NCCL, at real sizes and without either.

    with pretend_gpu(tensor_model_parallel_size=4) as parallel:
        block = build(parallel)  # inside, new tensors are on "meta"
        with Counts() as counts:
            block(x).backward(upstream)

The operators are those of the CUDA back end on an H100, and the collectives those of NCCL's code
paths. Tensors have no values, and autocast does not reach them: build the layers in bfloat16.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_mm.backends import registry
from mindspeed_mm.parallel import get_parallel_context, initialize_model_parallel
from tests.stand_ins import stand_in

_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_RELABELLINGS = {"_unsafe_view", "_wrap_tensor_autograd", "wait_tensor"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_READS = {"_local_scalar_dense", "equal", "nonzero"}
# torch.distributed's operators and the functional ones, by a part of their names.
_COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "send": "send",
    "recv": "receive",
}


@contextmanager
def pretend_gpu(*, rank=0, capability=(9, 0), **settings):
    """Be one rank of a job on GPUs, and yield its context. `settings` are as for a real one."""
    settings = {"params_dtype": torch.bfloat16} | settings
    axes = "tensor_model_parallel_size", "context_parallel_size"
    tp, cp = (settings.get(axis, 1) for axis in axes)
    with ExitStack() as stack:
        stack.enter_context(get_parallel_context().as_current())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch prefixes it with a rank
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=tp * cp)
        stack.callback(dist.destroy_process_group)
        parallel = initialize_model_parallel(**settings, device="cpu")
        stack.callback(parallel.destroy)
        parallel.groups, parallel.device = _as_nccl(parallel.groups), torch.device("meta")
        stack.enter_context(stand_in("cuda", capability=capability))
        stack.enter_context(patch.dict(registry.BACKENDS, meta=registry.cuda))
        stack.enter_context(patch.object(torch, "rms_norm", _fused_rms_norm))
        stack.enter_context(parallel.device)
        yield parallel


def _as_nccl(groups):
    """Rename the back end of the groups that carry activations. The others stay fake."""
    renamed = {}
    for axis in ("tp", "cp", "ulysses", "ring"):
        group = getattr(groups, axis)
        renamed[axis] = replace(group, backend="nccl")
        fake = group.process_group._get_backend(torch.device("cpu"))
        kind = dist.ProcessGroup.BackendType.CUSTOM
        group.process_group._register_backend(torch.device("meta"), kind, fake)
    return replace(groups, **renamed)


class _FusedRMSNorm(torch.autograd.Function):
    """One pass each way, as on CUDA. "meta" would run the composite's dozen operators."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * x, None if weight is None else torch.empty_like(weight)


def _fused_rms_norm(x, shape, weight=None, eps=None):
    return _FusedRMSNorm.apply(x, weight)


class Counts(TorchDispatchMode):
    """What happens on the device inside a `with` block, forward and backward.

    Attributes:
        operators: how often each operator that launches a kernel ran. A few launch several.
        elementwise_bytes: what all of them but matmuls and attention read and wrote.
        collectives: by kind, such as "all_gather", "send" and "receive". An all-to-all that is
            given sizes is an "all_to_all_v".
        reads: how often the host asked for a value of the device, and so waited. It gets zeros.
    """

    def __init__(self):
        super().__init__()
        self.operators, self.collectives = Counter(), Counter()
        self.elementwise_bytes = self.reads = 0

    @property
    def launches(self):
        return self.operators.total()

    @property
    def matmuls(self):
        return sum(self.operators[name] for name in _MATMULS)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = _on_device((args, kwargs))
        if name == "wait_tensor":
            return args[0]  # as the real operator does; the one for "meta" makes a copy
        if "c10d" in operator.namespace and name not in _RELABELLINGS and inputs:
            return self._communicate(operator, args, kwargs)
        if inputs and (answer := _answer_to_a_read(name, args, kwargs)) is not None:
            self.reads += 1
            return answer
        result = operator(*args, **kwargs)
        outputs = _on_device(result)
        launches = any(x.numel() for x in outputs) or (inputs and name.startswith("_foreach"))
        if launches and not operator.is_view and name not in _ALLOCATIONS | _RELABELLINGS:
            self.operators[name] += 1
            if name not in _MATMULS and "attention" not in name:
                read = inputs[1:] if name in _FILLS | _OVERWRITES else inputs
                self.elementwise_bytes += sum(map(_stored_bytes, (*read, *outputs)))
        return result

    def _communicate(self, operator, args, kwargs):
        name, schema = operator.overloadpacket.__name__, operator._schema
        kinds = (kind for part, kind in _COLLECTIVES.items() if part in name.replace("_", ""))
        kind = next(kinds, name.strip("_"))
        values = dict(zip((x.name for x in schema.arguments), args, strict=False), **kwargs)
        if values.get("input_split_sizes") or values.get("output_split_sizes"):
            kind += "_v"
        self.collectives[kind] += 1
        if operator.namespace == "c10d":  # these work in place, and return a handle last
            work = FakeWork().boxed()
            return work if len(schema.returns) == 1 else (args[0], work)
        if kind == "all_to_all":
            return torch.empty_like(args[0])
        return operator(*args, **kwargs)


def _answer_to_a_read(name, args, kwargs):
    """Return zeros for an operator that makes the host wait for a value, else None."""
    if name == "nonzero":
        return args[0].new_empty(0, args[0].dim(), dtype=torch.int64)
    if name in _READS:
        return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
    if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="cpu")
    if name == "copy_" and args[0].is_cpu:
        return args[0].zero_()
    return None


def _on_device(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_cpu]


def _stored_bytes(x):
    """Count a broadcast axis once."""
    sizes = (size for size, step in zip(x.shape, x.stride(), strict=True) if step)
    return torch.Size(sizes).numel() * x.element_size()
