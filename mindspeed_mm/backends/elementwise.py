"""Norms, rotary positions and SwiGLU: fused on an NPU, plain operators elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import npu
from .dispatch import BACKENDS

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def _on_npu(x: Tensor) -> bool:
    return BACKENDS.get("cpu" if x.is_cpu else x.device.type) is npu  # `device` is slow


def _is_one_generated_token(x: Tensor, width: int) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() == width > 0 and x.is_inference()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Normalise the last axis in at least float32, cast back, then multiply by the weight."""
    if _on_npu(x) and (fused := npu.rms_norm(x, weight, eps)) is not None:
        return fused
    if weight is not None and x.dtype == weight.dtype == torch.float32:  # nothing to cast back
        width = x.shape[-1]
        if _is_one_generated_token(x, width) and eps > 0:
            # Two operators, where the CPU's composite takes seven.
            scale = (torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            return torch.addcmul(_ZERO, x, weight, value=scale)
        return torch.rms_norm(x, (width,), weight, eps)
    normed = F.rms_norm(x, x.shape[-1:], None, eps).to(x.dtype)  # autocast may have widened it
    return normed if weight is None else normed * weight


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise the last axis."""
    trains = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    if trains and x.device.type == "cpu" and x.dtype.itemsize == 2:
        # The CPU kernel sums the parameters' gradients in the dtype of x. In bfloat16 they are
        # 16% off after 16,384 rows.
        weight, bias = (None if p is None else p.float() for p in (weight, bias))
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of features by the tables' angles, in the promoted dtype, and cast back.

    Args:
        x: [S, B, N, D], with D even.
        cos, sin: [S, B|1, 1, D], each pair's angle at both of its features.
        interleaved: whether feature 2i pairs with 2i + 1, rather than i with i + D/2.
    """
    width = x.shape[-1]
    if width % 2 or cos.shape[-1] != width or sin.shape[-1] != width:
        raise ValueError(
            f"Rotation needs an even head width and tables of that full width, but x is "
            f"{list(x.shape)}, cos is {list(cos.shape)} and sin is {list(sin.shape)}."
        )
    wide = x if x.dtype == cos.dtype else x.to(torch.promote_types(x.dtype, cos.dtype))
    if _on_npu(x) and (fused := npu.rotate(wide, cos, sin, interleaved)) is not None:
        return fused.to(x.dtype)
    if interleaved:
        first, second = wide.unflatten(-1, (width // 2, 2)).unbind(-1)
        quarter_turn = torch.stack((-second, first), -1).flatten(-2)
    else:
        first, second = wide.split_with_sizes((width // 2, width // 2), -1)
        quarter_turn = torch.cat((-second, first), -1)
    turned = torch.addcmul(wide * cos, quarter_turn, sin)
    return turned if turned.dtype == x.dtype else turned.to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up."""
    if _on_npu(gate) and (fused := npu.swiglu(gate, up)) is not None:
        return fused
    return F.silu(gate) * up
