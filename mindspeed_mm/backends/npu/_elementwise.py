"""Ascend's fused elementwise operators."""

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import first_order_only

from ._fusion import DTYPES


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    """Normalise with the fused operator, or return None outside its limits."""
    if x.dtype not in DTYPES or not 2 <= x.dim() <= 8 or x.numel() == 0:
        return None
    if weight is not None and weight.dtype == x.dtype and weight.dim() == 1:
        return first_order_only(torch.ops.npu.npu_rms_norm(x, weight, eps)[0])
    normed = first_order_only(torch.ops.npu.npu_rms_norm(x, x.new_ones(x.shape[-1]), eps)[0])
    return normed if weight is None else normed * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    """Rotate with the fused operator, or return None outside its limits."""
    wide = torch.promote_types(x.dtype, cos.dtype)
    if wide not in DTYPES or x.dim() != 4 or x.numel() == 0 or cos.shape != sin.shape:
        return None
    length, batch, heads, head_dim = x.shape
    shared = cos.shape == (length, 1, 1, head_dim)
    if interleaved:
        fits = shared and batch * heads < 1000
    else:
        fits = (shared or cos.shape == (length, batch, 1, head_dim)) and max(batch, heads) < 1000
    if not fits or head_dim >= 896:
        return None
    mode = "interleave" if interleaved else "half"
    if x.dtype == cos.dtype == sin.dtype:
        return first_order_only(torch.ops.npu.npu_rotary_mul(x, cos, sin, mode))
    turned = torch.ops.npu.npu_rotary_mul(x.to(wide), cos.to(wide), sin.to(wide), mode)
    return first_order_only(turned).to(x.dtype)


def takes_swiglu(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.numel() > 0


def swiglu(x: Tensor, dim: int) -> Tensor:
    """Return silu(first half) * second half of a contiguous tensor."""
    return first_order_only(torch.ops.npu.npu_swiglu(x, dim))
