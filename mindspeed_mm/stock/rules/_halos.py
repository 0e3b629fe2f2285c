"""Compute an operator whose results each read a few neighbouring positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.stock.tensors.movement import fetch
from mindspeed_mm.stock.tensors.operands import filler
from mindspeed_mm.stock.tensors.ownership import Ownership
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._table import require


def with_halos(
    x: Sharded,
    length: int,
    reads: Callable[[Span], Span],
    compute: Callable[[Tensor], Tensor],
    *,
    first_result: Callable[[int], int] | None = None,
    padding: float = 0.0,
) -> Sharded:
    """Give each rank an even share of the results, and send it the inputs that it lacks for them.

    Backward sends the halos' gradients back. Since the shares depend on the length alone, two
    branches of a network end up sharded alike.

    Args:
        length: the number of results along the sharded dim.
        reads: gives the inputs that some results read. Those outside `x` count as `padding`.
        compute: the operator, which must not pad the sharded dim.
        first_result: gives the first result that `compute` makes of inputs from a position on. The
            default is the first one that `reads` was asked about.
    """
    require(length > 0 and x.length > 0)
    dim, rank, everything = x.sharded_dim, x.group.rank, Span(0, x.length)
    ownership = Ownership.balanced(length, x.group.size)
    shares = ownership.partition.spans
    wanted = tuple((reads(share).within(everything),) if share.size else () for share in shares)
    parts = fetch(x.local, dim, x.ownership, wanted, x.group)
    # A rank without results computes one from padding, so that all ranks run the same operators.
    own = shares[rank] if shares[rank].size else Span(0, 1)
    inputs = reads(own)
    before = min(max(-inputs.start, 0), inputs.size)
    after = inputs.size - before - sum(part.shape[dim] for part in parts)
    first, last = ([filler(x.local, dim, n, padding)] if n else [] for n in (before, after))
    parts = [*first, *parts, *last]
    result = compute(parts[0] if len(parts) == 1 else torch.cat(parts, dim))
    if result.shape[dim] != shares[rank].size:
        skipped = 0 if first_result is None else own.start - first_result(inputs.start)
        result = result.narrow(dim, skipped, shares[rank].size)
    return x.result(result, ownership=ownership)


def sliding(
    x: Sharded,
    extent: int,
    stride: int,
    margin: int,
    compute: Callable[[Tensor], Tensor],
    padding: float = 0.0,
) -> Sharded:
    """Do `with_halos` for a window of `extent` positions, with `margin` of padding at each end."""

    def reads(results: Span) -> Span:
        return Span(results.start * stride, (results.stop - 1) * stride + extent).shifted(-margin)

    length = (x.length + 2 * margin - extent) // stride + 1
    return with_halos(x, length, reads, compute, padding=padding)


def per_dim(value: int | Sequence[int], dims: int) -> list[int]:
    """Return one of torch's sizes, strides or paddings as a list with an entry for each dim."""
    listed = list(value) if isinstance(value, Sequence) else [value]
    require(len(listed) in (1, dims))
    return listed * (dims // len(listed))
