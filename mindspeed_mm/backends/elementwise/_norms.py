"""Norms over the last dim."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends import cuda, npu
from mindspeed_mm.backends.derivatives import may_fuse
from mindspeed_mm.backends.kernel import at_least_float32

from ._forms import backend_of, on_npu

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def _is_one_generated_token(x: Tensor, width: int) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() == width > 0 and x.is_inference()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Divide by the root mean square over the last dim, and multiply by the weight.

    The statistics are computed in at least float32. The normalised values are cast back to the
    dtype of `x` before the weight is applied, unless one fused kernel does both.

    Args:
        x: `[..., d]`. The result has the same shape.
        weight: `[d]`, or None for no scaling.
        eps: What is added to the mean square before the root is taken.
    """
    if not may_fuse():
        normed = _normalized(x, eps, centred=False).to(x.dtype)
        return normed if weight is None else normed * weight
    if on_npu(x) and (fused := npu.rms_norm(x, weight, eps)) is not None:
        return fused
    if weight is not None and x.dtype == weight.dtype == torch.float32:  # nothing to cast back
        width = x.shape[-1]
        if _is_one_generated_token(x, width) and eps > 0:
            # Two operators, where the CPU's composite takes seven.
            scale = (torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            return torch.addcmul(_ZERO, x, weight, value=scale)
        return torch.rms_norm(x, (width,), weight, eps)
    if (
        weight is not None
        and weight.dtype == x.dtype
        and weight.dim() == 1
        and backend_of(x) is cuda
    ):
        return F.rms_norm(x, x.shape[-1:], weight, eps).to(x.dtype)  # one pass, and one rounding
    normed = F.rms_norm(x, x.shape[-1:], None, eps).to(x.dtype)  # autocast may have widened it
    return normed if weight is None else normed * weight


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Apply `F.layer_norm` over the last dim.

    Unlike torch's on a CPU, it sums the parameters' gradients in float32 for inputs in half
    precision.

    Args:
        x: `[..., d]`. The result has the same shape.
        weight: `[d]`, or None for no scaling.
        bias: `[d]`, or None.
        eps: What is added to the variance before the root is taken.
    """
    if not may_fuse():
        normed = _normalized(x, eps, centred=True)
        normed = normed if weight is None else normed * weight
        return (normed if bias is None else normed + bias).to(x.dtype)
    trains = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    if trains and x.device.type == "cpu" and x.dtype.itemsize == 2:
        # The CPU kernel sums the parameters' gradients in the dtype of x. In bfloat16 they are
        # 16% off after 16,384 rows.
        weight, bias = (None if p is None else p.float() for p in (weight, bias))
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _normalized(x: Tensor, eps: float, centred: bool) -> Tensor:
    """A norm in plain operators. torch's own treats its statistics as constants in a tangent."""
    x = x.to(at_least_float32(x.dtype))
    if centred:
        x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
