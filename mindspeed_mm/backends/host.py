"""The host's copy of a small device tensor, so that a stack of layers waits for it only once.

A copy belongs to the tensor's memory, so views of the same elements share it, and it is dropped
when the tensor is changed in place or freed. A write by a collective or through `.data` goes
unnoticed, because torch does not count it.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

_Layout = tuple[Any, ...]
_copies: WeakKeyDictionary[Any, dict[_Layout, tuple[int | None, NDArray[Any]]]]
_copies = WeakKeyDictionary()


def host_values(tensor: Tensor) -> NDArray[Any] | None:
    """Return the elements of a boolean or integer tensor, or None if no copy could be trusted.

    That is so in a trace, in the capture of a device graph, and for a device tensor that was made
    in inference mode, whose changes torch does not count.
    """
    if not _is_readable(tensor):
        return None
    if tensor.is_cpu:
        return tensor.numpy()
    kept = _copies.get(tensor.untyped_storage(), {}).get(_layout(tensor))
    if kept is not None and kept[0] == _version(tensor):
        return kept[1].reshape(tensor.shape)
    if tensor.is_inference():
        return None
    copy = tensor.cpu()
    keep_host_values(tensor, copy)
    return copy.numpy()


def keep_host_values(tensor: Tensor, copy: Tensor) -> None:
    """Spare `host_values` its wait, for a tensor that the caller has made and will not change."""
    if _is_readable(tensor) and not tensor.is_cpu:
        copies = _copies.setdefault(tensor.untyped_storage(), {})
        copies[_layout(tensor)] = _version(tensor), copy.numpy()


def _is_readable(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    module = torch.get_device_module(tensor.device)
    return not getattr(module, "is_current_stream_capturing", bool)()


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _layout(tensor: Tensor) -> _Layout:
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
    return tensor.dtype, tensor.storage_offset(), *axes
