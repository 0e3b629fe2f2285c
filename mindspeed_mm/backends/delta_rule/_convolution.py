"""The short convolution over the tokens that comes before the rule."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.tracing import constant


def causal_convolution(x: Tensor, weight: Tensor, bounds: tuple[int, ...] | None = None) -> Tensor:
    """Mix each channel of a token with that of the tokens just before it, which start as zeros.

    Args:
        x: [s, b, channels]. The result has the same shape.
        weight: [channels, taps]. The last tap is for the token itself.
        bounds: the borders of documents, across which nothing is mixed.
    """
    weight, reach = weight.to(x.dtype), weight.shape[1] - 1
    if x.numel() == 0:
        return x * weight[:, -1]
    if bounds is not None:
        places = constant(_places_with_gaps, x, bounds, reach)
        spread = x.new_zeros(len(x) + reach * (len(bounds) - 2), *x.shape[1:])
        return causal_convolution(spread.index_copy(0, places, x), weight).index_select(0, places)
    # As an image of s x b pixels with its channels last, the tokens need no transposing copy.
    image, kernel = x[None].permute(0, 3, 1, 2), weight[:, None, :, None]
    mixed = F.conv2d(image, kernel, padding=(reach, 0), groups=len(weight))
    return mixed.permute(0, 2, 3, 1).squeeze(0)[: x.shape[0]]


def _places_with_gaps(bounds: tuple[int, ...], gap: int, device: torch.device) -> Tensor:
    tokens = torch.arange(bounds[-1], device=device)
    return tokens + gap * torch.bucketize(tokens, tokens.new_tensor(bounds[1:]), right=True)
