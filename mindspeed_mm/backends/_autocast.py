"""The casts that autocast would make, for operators that are not on its lists."""

import torch
from torch import Tensor

from .torch_internals import get_autocast_dtype, is_autocast_enabled


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast would for a product, if it is on. The raw kernels are not on its lists."""
    kind = tensors[0].device.type
    if kind == "meta" or not is_autocast_enabled(kind):
        return tensors
    dtype = get_autocast_dtype(kind)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)
