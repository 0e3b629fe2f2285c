"""The memory-efficient attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.derivatives import first_order_only
from mindspeed_mm.backends.kernel import (
    Gradients,
    Kernel,
    Options,
    Result,
    repeat_heads,
    sum_over_groups,
)
from mindspeed_mm.backends.mask import AttentionMask

from ._alignment import aligned, aligned_bias, unpadded

_LSE_ALIGNMENT = 32


class EfficientKernel(Kernel):
    """For mask tensors, float32 and GPUs before Ampere."""

    name = "cuda_efficient"
    strip_rows = 2048

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        out, lse, seed, offset = torch.ops.aten._scaled_dot_product_efficient_attention(
            *(_to_efficient(x, q) for x in (q, k, v)),
            _bias(mask.tensor, q),
            options.needs_lse,
            options.dropout,
            mask.after is not None,
            scale=options.scale,
        )
        out = unpadded(first_order_only(out), q.shape[3]).permute(2, 0, 1, 3)
        return Result(out, lse[..., : q.shape[0]].permute(2, 0, 1), (seed, offset))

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
        lse = F.pad(result.lse.permute(1, 2, 0), (0, -q.shape[0] % _LSE_ALIGNMENT), value=torch.inf)
        # The kernel derives the token stride of `out` from its shape.
        out = aligned(result.out.transpose(0, 1)).contiguous().transpose(1, 2)
        unused = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            *(_to_efficient(x, q) for x in (grad, q, k, v)),
            _bias(mask.tensor, q),
            out,
            lse.contiguous(),
            *(result.state or (unused, unused)),
            options.dropout,
            [True, True, True, False],
            mask.after is not None,
            scale=options.scale,
        )
        dq, dk, dv = (unpadded(x, q.shape[3]).permute(2, 0, 1, 3) for x in grads[:3])
        return dq, sum_over_groups(dk, k.shape[2]), sum_over_groups(dv, k.shape[2])


def _to_efficient(x: Tensor, q: Tensor) -> Tensor:
    """Return [B, N, S, D]. Before torch 2.14 the kernel has no grouped heads."""
    return aligned(repeat_heads(x, q.shape[2])).permute(1, 2, 0, 3)


def _bias(tensor: Tensor | None, q: Tensor) -> Tensor | None:
    """Return the mask as a [B, N, Sq, Sk] view, since the kernel does not broadcast it."""
    bias, (sq, batch, heads, _) = aligned_bias(tensor, q.dtype), q.shape
    return None if bias is None else bias.expand(batch, heads, sq, -1)
