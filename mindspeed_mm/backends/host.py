"""The host's copy of a small device tensor, so that a stack of layers waits for it only once.

A copy belongs to the tensor's memory, so views of the same elements share it, and it is dropped
when the tensor is changed in place or freed. torch does not count a write by a collective or
through `.data`, so a copy of a user's tensor also lasts for one forward pass only.

Internal.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from .reads import note_read
from .torch_internals import in_backward, in_functorch_transform, version_of

_Layout = tuple[Any, ...]


@dataclass
class _Copies:
    """What the host knows of one storage."""

    by_layout: dict[_Layout, tuple[int | None, NDArray[Any]]] = field(default_factory=dict)
    readers: set[Hashable] = field(default_factory=set)
    is_ours: bool = False


_copies: WeakKeyDictionary[Any, _Copies] = WeakKeyDictionary()


def note_reader(reader: Hashable, *tensors: object) -> None:
    """Say that a layer is given these. If it was before, a new pass has begun, and reads anew."""
    note_read(*tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_cpu or not is_readable(tensor):
            continue
        copies = _copies_of(tensor)
        recomputing = in_backward()
        if reader in copies.readers and not (copies.is_ours or recomputing):
            copies.by_layout.clear()
            copies.readers.clear()
        copies.readers.add(reader)


def host_values(tensor: Tensor) -> NDArray[Any] | None:
    """Return the elements of a boolean or integer tensor, or None if no copy could be trusted.

    That is so in a trace, in the capture of a device graph, and for a device tensor that was made
    in inference mode, whose changes torch does not count.
    """
    if not is_readable(tensor):
        return None
    if tensor.is_cpu:
        return tensor.numpy()
    kept = _copies_of(tensor).by_layout.get(_layout(tensor))
    if kept is not None and kept[0] == _version(tensor):
        return kept[1].reshape(tensor.shape)
    if tensor.is_inference():
        return None
    values = tensor.cpu().numpy()
    _copies_of(tensor).by_layout[_layout(tensor)] = _version(tensor), values
    return values


def keep_host_values(tensor: Tensor, copy: Tensor) -> None:
    """Spare `host_values` its wait, for a tensor that the caller has made and will not change."""
    if is_readable(tensor) and not tensor.is_cpu:
        copies = _copies_of(tensor)
        copies.by_layout[_layout(tensor)], copies.is_ours = (_version(tensor), copy.numpy()), True


def _copies_of(tensor: Tensor) -> _Copies:
    return _copies.setdefault(tensor.untyped_storage(), _Copies())


def is_readable(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if torch.jit.is_tracing() or in_functorch_transform():
        return False
    module = torch.get_device_module(tensor.device)
    return not getattr(module, "is_current_stream_capturing", bool)()


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def _layout(tensor: Tensor) -> _Layout:
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
    return tensor.dtype, tensor.storage_offset(), *axes
