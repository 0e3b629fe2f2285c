"""The CPU's fused attention kernel."""

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import first_order_only
from mindspeed_mm.backends.kernel import (
    Gradients,
    Kernel,
    Options,
    Result,
    additive,
    at_least_float32,
)
from mindspeed_mm.backends.mask import AttentionMask
from mindspeed_mm.backends.tracing import strides_are_hidden


class CpuFlashKernel(Kernel):
    name = "cpu_flash"
    strip_rows = 256

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            _to_kernel(q),
            _to_kernel(k),
            _to_kernel(v),
            is_causal=mask.after is not None,
            attn_mask=_bias(mask.tensor, q.dtype),
            scale=options.scale,
        )
        return Result(first_order_only(out).permute(2, 0, 1, 3), lse.permute(2, 0, 1))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        options: Options,
        result: Result,
    ) -> Gradients:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(_to_kernel(x) for x in (grad, q, k, v, result.out)),
            result.lse.permute(1, 2, 0),
            0.0,
            mask.after is not None,
            attn_mask=_bias(mask.tensor, q.dtype),
            scale=options.scale,
        )
        return dq.permute(2, 0, 1, 3), dk.permute(2, 0, 1, 3), dv.permute(2, 0, 1, 3)


def _to_kernel(x: Tensor) -> Tensor:
    """Return [B, N, S, D]. The kernel misreads a head that is not a row-major matrix, silently."""
    if strides_are_hidden() or x.stride(3) != 1 or x.stride(0) < x.shape[3]:
        x = x.contiguous()
    return x.permute(1, 2, 0, 3)


def _bias(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None:
        return None
    # Half inputs take a float32 mask as it is; float64 inputs silently misread one.
    exact = tensor.dtype in (torch.bool, dtype)
    bias = additive(tensor, dtype if exact else at_least_float32(dtype))
    return bias.contiguous() if strides_are_hidden() or bias.stride(3) != 1 else bias
