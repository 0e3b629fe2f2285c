"""Real results for small integer and boolean operators, for code that branches on their values."""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_SMALL = 64 * 2**10  # bytes, as in cann.c


class real_integers(TorchDispatchMode):
    """Inside, masks, counts and indices have their real values, as long as all tensors are small.

    Each operator still runs on the dry device and is counted. The CPU repeats it unseen. Some of
    torch's derivatives take other kernels under any such mode, so do not count kernels with it.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        repeatable = operator.namespace == "aten" and not operator.is_view
        if not repeatable or torch.Tag.nondeterministic_seeded in operator.tags:
            return operator(*args, **kwargs)
        if any(type(x) is not torch.Tensor or x.nbytes > _SMALL for x in tensors):
            return operator(*args, **kwargs)
        host_args, host_kwargs = tree_map(_copy_on_host, (args, kwargs))
        result = operator(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and result.is_npu):
            return result
        if result.is_floating_point() or result.nbytes > _SMALL:
            return result
        values = operator(*host_args, **host_kwargs)
        if values.shape != result.shape:  # it depends on the values, as nonzero's does
            result = result.new_empty(values.shape)
        _host_view(result).copy_(values)
        return result


def _copy_on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _host_view(value).clone() if isinstance(value, torch.Tensor) else value


def _host_view(x):
    """The dry device's memory is the host's."""
    if x.is_cpu or not x.numel():
        return x if x.is_cpu else torch.empty(x.shape, dtype=x.dtype)
    storage = x.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=x.dtype, count=storage.nbytes() // x.itemsize)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())
