"""Gates, which multiply one activation by another."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends import npu

from ._forms import fuses_on_npu, rounded, takes_own_derivative


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return x + gate update, computed in the widest dtype and returned in that of `x`."""
    if x.shape == update.shape and takes_own_derivative():
        return _GatedSum.apply(x, update, gate)
    return torch.addcmul(x, update, gate).to(x.dtype)


class _GatedSum(torch.autograd.Function):
    """Autograd's own backward makes eight passes over the tokens, most of them in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(update if gate.requires_grad else None, gate)
        ctx.update_dtype = update.dtype
        return rounded(x.dtype, torch.addcmul, x, update, gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        update, gate = ctx.saved_tensors
        grad_update = rounded(ctx.update_dtype, torch.mul, grad, gate)
        if update is None:
            return grad, grad_update, None
        # bfloat16 has the range of float32, where the products of float16 may overflow.
        terms = (grad.float() if grad.dtype == torch.float16 else grad) * update
        shared = [dim for dim, size in enumerate(gate.shape) if size != grad.shape[dim]]
        wide = torch.promote_types(terms.dtype, gate.dtype)
        return grad, grad_update, terms.sum(shared, keepdim=True, dtype=wide) if shared else terms


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. On an NPU it is one kernel if both have one shape and dtype."""
    if (
        fuses_on_npu(gate)
        and gate.shape == up.shape
        and gate.dtype == up.dtype
        and npu.takes_swiglu(gate)
    ):
        return npu.swiglu(torch.cat((gate, up), -1).contiguous(), -1)
    return F.silu(gate) * up


def fuses_swiglu(x: Tensor) -> bool:
    """Say whether `stacked_swiglu` pays for matmuls of tokens like these."""
    return fuses_on_npu(x) and npu.takes_swiglu(x) and not torch.compiler.is_compiling()


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    """`swiglu` of the two halves of the last dim, which the fused operator reads without a copy."""
    if not fuses_swiglu(gate_and_up):
        return swiglu(*gate_and_up.chunk(2, -1))
    return npu.swiglu(gate_and_up.contiguous(), -1)


def stacked_swiglu(gate_and_up: Tensor) -> Tensor:
    """`swiglu` of a contiguous [2, ...], which the fused operator reads without a copy."""
    if not fuses_swiglu(gate_and_up):
        return swiglu(*gate_and_up)
    return npu.swiglu(gate_and_up.flatten(0, -2), 0).view(gate_and_up.shape[1:])
