"""Align tensors for CUDA's attention kernels, which load 16 bytes at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.kernel import additive, clamp_finite
from mindspeed_mm.backends.tracing import strides_are_hidden

ALIGNMENT = 8  # elements


def aligned(x: Tensor) -> Tensor:
    """Pad the last axis with zeros, or copy, until every row starts on a 16-byte boundary."""
    if padding := -x.shape[-1] % ALIGNMENT:
        return F.pad(x, (0, padding)).contiguous()
    if strides_are_hidden():
        return x.contiguous()
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()
    if x.stride(-1) == 1 and all(step % ALIGNMENT == 0 for step in (offset, *x.stride()[:-1])):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def unpadded(x: Tensor, head_dim: int) -> Tensor:
    return x if x.shape[-1] == head_dim else x[..., :head_dim]


def aligned_bias(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return the mask as numbers to add, in aligned rows. Broadcast axes keep their size of 1."""
    if tensor is None:
        return None
    if tensor.dtype != torch.bool:
        # The kernels multiply by log2(e), which would turn the customary finfo.min into -inf.
        tensor = clamp_finite(tensor, torch.finfo(torch.float32).max / 2)
    sk = tensor.shape[3]
    # Padding even an aligned length spares torch.compile a guard on it.
    rows = (sk // ALIGNMENT + 1) * ALIGNMENT
    padded = F.pad(additive(tensor, dtype), (0, rows - sk)).contiguous()
    return padded[..., :sk]
