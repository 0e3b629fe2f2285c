"""Move small tensors from the host to a device. Internal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_internals import is_fake


def to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move host tensors in one copy for each dtype, without waiting for the device."""
    if all(tensor.device == device for tensor in tensors):
        return list(tensors)
    if len(tensors) == 1:
        return [_queue_copy(tensors[0].contiguous(), device)]
    moved = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        joined = _queue_copy(torch.cat([tensor.flatten() for tensor in alike]), device)
        moved[dtype] = iter(joined.split([tensor.numel() for tensor in alike]))
    return [next(moved[tensor.dtype]).view(tensor.shape) for tensor in tensors]


def _queue_copy(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "meta" and not is_fake(tensor):
        # A copy from pageable memory waits for the device's queue, even with `non_blocking`.
        # One that is pinned already is the caller's, who may refill it before the copy runs.
        tensor = (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()
    return tensor.to(device, non_blocking=True)
