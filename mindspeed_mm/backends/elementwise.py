"""Norms, rotary positions and gates: fused on an NPU, in few passes elsewhere. Internal."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cuda, npu
from ._dispatch import BACKENDS
from .derivatives import is_transformed, may_fuse
from .kernel import at_least_float32
from .reads import note_read

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def _backend(x: Tensor) -> ModuleType | None:
    return BACKENDS.get("cpu" if x.is_cpu else x.device.type)  # `device` is slow


def _on_npu(x: Tensor) -> bool:
    return _backend(x) is npu


def _fuses_on_npu(x: Tensor) -> bool:
    return _backend(x) is npu and may_fuse()


def _is_one_generated_token(x: Tensor, width: int) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() == width > 0 and x.is_inference()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Normalise the last axis in at least float32, cast back, then multiply by the weight."""
    if not may_fuse():
        normed = _normalized(x, eps, centred=False).to(x.dtype)
        return normed if weight is None else normed * weight
    if _on_npu(x) and (fused := npu.rms_norm(x, weight, eps)) is not None:
        return fused
    if weight is not None and x.dtype == weight.dtype == torch.float32:  # nothing to cast back
        width = x.shape[-1]
        if _is_one_generated_token(x, width) and eps > 0:
            # Two operators, where the CPU's composite takes seven.
            scale = (torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            return torch.addcmul(_ZERO, x, weight, value=scale)
        return torch.rms_norm(x, (width,), weight, eps)
    if weight is not None and weight.dtype == x.dtype and weight.dim() == 1 and _backend(x) is cuda:
        return F.rms_norm(x, x.shape[-1:], weight, eps).to(x.dtype)  # one pass, and one rounding
    normed = F.rms_norm(x, x.shape[-1:], None, eps).to(x.dtype)  # autocast may have widened it
    return normed if weight is None else normed * weight


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise the last axis."""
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
    if torch.is_grad_enabled():
        note_read(cos, sin)
    if _fuses_on_npu(x) and (fused := npu.rotate(x, cos, sin, interleaved)) is not None:
        return fused
    trains_table = cos.requires_grad or sin.requires_grad
    if x.requires_grad and not trains_table and _takes_own_derivative():
        return _Rotation.apply(x, cos, sin, interleaved, 1)
    turned = torch.addcmul(x * cos, _quarter_turn(x, interleaved), sin)
    return turned if turned.dtype == x.dtype else turned.to(x.dtype)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    if interleaved:
        first, second = x.unflatten(-1, (half, 2)).unbind(-1)
        return torch.stack((-second, first), -1).flatten(-2)
    first, second = x.split_with_sizes((half, half), -1)
    return torch.cat((-second, first), -1)


def _takes_own_derivative() -> bool:
    """Whether a hand-written backward pays. A compiler fuses the passes by itself."""
    return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_transformed())


def _rounded(
    dtype: torch.dtype, operator: Callable[..., Tensor], x: Tensor, *others: Tensor, **options: Any
) -> Tensor:
    """Compute in the widest dtype and store in `dtype`, in one pass where the device can."""
    if torch.is_grad_enabled() or _on_npu(x):  # a second derivative cannot follow `out=`
        return operator(x, *others, **options).to(dtype)
    return operator(x, *others, **options, out=torch.empty_like(x, dtype=dtype))


class _Rotation(torch.autograd.Function):
    """The gradient is turned back by the same angles, and only one pass is in the wide dtype."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.direction = interleaved, direction
        turned = _quarter_turn(x, interleaved)
        return _rounded(x.dtype, torch.addcmul, x * cos, turned, sin, value=direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The adjoint takes the partner's sine, which differs in a table with another pairing.
        half = sin.shape[-1] // 2
        if ctx.interleaved:
            sin = sin.unflatten(-1, (half, 2)).flip(-1).flatten(-2)
        else:
            sin = sin.roll(half, -1)
        turned = _Rotation.apply(grad, cos, sin, ctx.interleaved, -ctx.direction)
        return turned, None, None, None, None


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return x + gate update, computed in the widest dtype and returned in that of `x`."""
    if x.shape == update.shape and _takes_own_derivative():
        return _GatedSum.apply(x, update, gate)
    return torch.addcmul(x, update, gate).to(x.dtype)


class _GatedSum(torch.autograd.Function):
    """Autograd's own backward makes eight passes over the tokens, most of them in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(update if gate.requires_grad else None, gate)
        ctx.update_dtype = update.dtype
        return _rounded(x.dtype, torch.addcmul, x, update, gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        update, gate = ctx.saved_tensors
        grad_update = _rounded(ctx.update_dtype, torch.mul, grad, gate)
        if update is None:
            return grad, grad_update, None
        # bfloat16 has the range of float32, where the products of float16 may overflow.
        terms = (grad.float() if grad.dtype == torch.float16 else grad) * update
        shared = [dim for dim, size in enumerate(gate.shape) if size != grad.shape[dim]]
        wide = torch.promote_types(terms.dtype, gate.dtype)
        return grad, grad_update, terms.sum(shared, keepdim=True, dtype=wide) if shared else terms


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up."""
    if (
        _fuses_on_npu(gate)
        and gate.shape == up.shape
        and gate.dtype == up.dtype
        and npu.takes_swiglu(gate)
    ):
        return npu.swiglu(torch.cat((gate, up), -1).contiguous(), -1)
    return F.silu(gate) * up


def fuses_swiglu(x: Tensor) -> bool:
    """Say whether `stacked_swiglu` pays for products of tokens like these."""
    return _fuses_on_npu(x) and npu.takes_swiglu(x) and not torch.compiler.is_compiling()


def stacked_swiglu(gate_and_up: Tensor) -> Tensor:
    """`swiglu` of a contiguous [2, ...], which the fused operator reads without a copy."""
    if not fuses_swiglu(gate_and_up):
        return swiglu(*gate_and_up)
    return npu.swiglu(gate_and_up.flatten(0, -2), 0).view(gate_and_up.shape[1:])
