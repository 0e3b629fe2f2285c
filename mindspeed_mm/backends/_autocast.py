"""The casts that autocast would make, for operators that are not on its lists."""

import torch
from torch import Tensor

from .torch_internals import get_autocast_dtype, is_autocast_enabled


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors in the dtype that autocast would give the inputs of a matmul.

    Use it before an operator that autocast does not know, such as `block_forward`. Nothing is cast
    if autocast is off for the first tensor's device. A float64 tensor is never cast.
    """
    kind = tensors[0].device.type
    if kind == "meta" or not is_autocast_enabled(kind):
        return tensors
    dtype = get_autocast_dtype(kind)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)
