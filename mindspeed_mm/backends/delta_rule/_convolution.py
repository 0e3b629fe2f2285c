"""The short convolution over the tokens that comes before the rule.

It is a sum of shifted products. torch's convolutions want the tokens on the last dim, which costs
transposing copies, and their depthwise backward is slow on a CPU.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.tracing import constant


def causal_convolution(x: Tensor, weight: Tensor, bounds: tuple[int, ...] | None = None) -> Tensor:
    """Mix each channel of a token with that of the tokens just before it, which start as zeros.

    Args:
        x: [s, b, channels]. The result is like it, and is summed in at least float32.
        weight: [channels, taps]. The last tap is for the token itself.
        bounds: the borders of documents, across which nothing is mixed.
    """
    length, reach = x.shape[0], weight.shape[1] - 1
    if bounds is not None:
        places = constant(_places_with_gaps, x, bounds, reach)
        spread = x.new_zeros(length + reach * (len(bounds) - 2), *x.shape[1:])
        return causal_convolution(spread.index_copy(0, places, x), weight).index_select(0, places)
    taps = weight.to(at_least_float32(x.dtype)).T.contiguous()
    if not (torch.compiler.is_compiling() or is_transformed()):
        return _Convolution.apply(x, taps)
    padded = F.pad(x, (0, 0, 0, 0, reach, 0))
    first, *others = (padded.narrow(0, start, length) * tap for start, tap in enumerate(taps))
    return sum(others, first).to(x.dtype)


def _places_with_gaps(bounds: tuple[int, ...], gap: int, device: torch.device) -> Tensor:
    tokens = torch.arange(bounds[-1], device=device)
    return tokens + gap * torch.bucketize(tokens, tokens.new_tensor(bounds[1:]), right=True)


class _Convolution(torch.autograd.Function):
    """Autograd's own backward would fill a tensor of the full size for each shifted slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, taps)
        out = x * taps[-1]
        for shift in range(1, len(taps)):
            out[shift:].addcmul_(x[:-shift], taps[-1 - shift])
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, taps = ctx.saved_tensors
        of_x = grad * taps[-1]
        for shift in range(1, len(taps)):
            of_x[:-shift].addcmul_(grad[shift:], taps[-1 - shift])
        if x is None:
            return of_x.to(grad.dtype), None
        # bfloat16 has the range of float32, where the products of float16 may overflow.
        wide = grad.float() if grad.dtype == torch.float16 else grad
        products = (wide[shift:] * x[: -shift or None] for shift in reversed(range(len(taps))))
        of_taps = torch.stack([each.sum((0, 1), dtype=taps.dtype) for each in products])
        return of_x.to(grad.dtype), of_taps
