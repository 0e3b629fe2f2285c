"""The mean of a loss over the tokens of all ranks. Internal."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.mesh.group import Group

from .norms import (
    statistics_dtype,
)


def token_mean(losses: Tensor, weights: Tensor | None, group: Group) -> Tensor:
    """Return the weighted mean of all ranks' losses, or 0 if no token has a weight.

    Tokens that several ranks hold enter both sums equally often, so they need no special case.
    """
    if weights is None:
        weights = torch.ones_like(losses)
    if not isinstance(weights, Tensor):
        raise TypeError(
            f"weights={weights!r:.80} must be a tensor shaped like the losses, or None."
        )
    pairs = zip(weights.shape, losses.shape, strict=False)
    if weights.dim() != losses.dim() or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"The weights have the shape {list(weights.shape)} and the losses "
            f"{list(losses.shape)}. Shard both in the same way, and give the weights an axis of "
            "size 1 where they are shared."
        )
    dtype = statistics_dtype([losses])
    weights = weights.to(dtype).expand(losses.shape)
    terms = losses.to(dtype).masked_fill(weights == 0, 0) * weights  # padding may hold NaN
    total, count = all_reduce(torch.stack([terms.sum(), weights.sum()]), group)
    return total / count.masked_fill(count == 0, 1)
