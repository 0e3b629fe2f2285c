"""The casts that autocast would make, for operators that are not on its lists."""

import torch
from torch import Tensor


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast would for a product, if it is on. The raw kernels are not on its lists."""
    kind = tensors[0].device.type
    # torch_npu's transfer_to_npu wraps the public names in functions that end a compiled graph.
    if kind == "meta" or not torch._C.is_autocast_enabled(kind):
        return tensors
    dtype = torch._C.get_autocast_dtype(kind)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)
