"""Rules for operators that change the size of an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.stock.tensors.movement import fetch
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._halos import per_dim, sliding, with_halos
from ._indexing import narrowed
from ._reductions import locally
from ._table import NoRule, Operator, require, rule, sharded

# How many inputs on each side a mode of interpolation reads, beyond the nearest.
_HALOS = {
    "nearest": 0,
    "nearest-exact": 0,
    "linear": 1,
    "bilinear": 1,
    "trilinear": 1,
    "bicubic": 2,
}


@rule("F.pad")
def pad(
    func: Operator,
    x: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Tensor:
    x, amounts = sharded(x), [int(amount) for amount in pad]
    at = 2 * (x.ndim - 1 - x.sharded_dim)
    require(len(amounts) % 2 == 0 and x.length > 0)
    if any(amounts[at : at + 2]):
        (before, after), amounts[at : at + 2] = amounts[at : at + 2], (0, 0)
        require(min(before, after) >= 0 or mode == "constant")
        kept = Span(max(-before, 0), x.length - max(-after, 0))
        require(kept.size > 0)
        x, before, after = narrowed(x, kept), max(before, 0), max(after, 0)
        if mode == "constant":
            return _pad_with_constant(func, x, before, after, amounts, value)
        x = _pad_with_copies(x, before, after, mode)
        if not any(amounts):
            return x
    return locally(lambda local: func(local, amounts, mode, value), x)


def _pad_with_constant(
    func: Operator, x: Sharded, before: int, after: int, amounts: list[int], value: float | None
) -> Tensor:
    """The ranks at the two ends pad. Nothing is sent."""
    first, last = (x.ownership.runs[end].rank == x.group.rank for end in (0, -1))
    at = 2 * (x.ndim - 1 - x.sharded_dim)
    amounts[at : at + 2] = before * first, after * last
    padded = locally(lambda local: func(local, amounts, "constant", value), x)
    return x.result(padded.local, ownership=x.ownership.extended(before, after))


def _pad_with_copies(x: Sharded, before: int, after: int, mode: str) -> Sharded:
    n = x.length
    require(max(before, after) <= {"reflect": n - 1, "circular": n}.get(mode, before + after))
    source = {
        "replicate": lambda i: min(max(i, 0), n - 1),
        "reflect": lambda i: n - 1 - abs(n - 1 - abs(i)),
        "circular": lambda i: i % n,
    }.get(mode)
    if source is None:
        raise NoRule
    wanted = [list(spans) for spans in x.ownership.spans]
    front, back = (
        [Span(source(i), source(i) + 1) for i in outside]
        for outside in (range(-before, 0), range(n, n + after))
    )
    wanted[x.ownership.runs[0].rank][:0] = front
    wanted[x.ownership.runs[-1].rank] += back
    parts = fetch(x.local, x.sharded_dim, x.ownership, tuple(map(tuple, wanted)), x.group)
    return x.result(torch.cat(parts, x.sharded_dim), ownership=x.ownership.extended(before, after))


@rule("F.interpolate")
def interpolate(
    func: Operator,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **options: Any,
) -> Tensor:
    """Along the sharded dim, it covers enlarging by a whole factor."""
    x = sharded(x)
    if (axis := x.sharded_dim - 2) < 0:
        return locally(lambda local: func(local, size, scale_factor, mode, **options), x)
    require((size is None) != (scale_factor is None) and mode in _HALOS and x.length > 0)
    sizes = None if size is None else per_dim(size, x.ndim - 2)
    ratio = per_dim(scale_factor, x.ndim - 2)[axis] if sizes is None else sizes[axis] / x.length
    require((factor := int(ratio)) == ratio >= 1 and not options.get("antialias"))
    require(factor == 1 or not options.get("align_corners"))
    # torch multiplies by a float32 reciprocal. If that is too small, some results read one back.
    require(mode != "nearest" or float(np.float32(1 / factor)) * factor >= 1)

    def compute(local: Tensor) -> Tensor:
        if sizes is not None:
            sizes[axis] = local.shape[x.sharded_dim] * factor
        return func(local, sizes, scale_factor, mode, **options)

    def reads(results: Span) -> Span:
        inputs = Span(results.start // factor - halo, (results.stop - 1) // factor + 1 + halo)
        return inputs.within(Span(0, x.length))  # at the true ends, torch repeats the last input

    halo = _HALOS[mode] if factor > 1 else 0
    return with_halos(x, x.length * factor, reads, compute, first_result=lambda i: i * factor)


@rule("pixel_shuffle")
def pixel_shuffle(func: Operator, x: Tensor, upscale_factor: int) -> Tensor:
    x = sharded(x)
    result = locally(lambda local: func(local, upscale_factor), x, [x.ndim - 3])
    is_spatial = x.sharded_dim >= x.ndim - 2
    return x.result(result.local, ownership=x.ownership.scaled(upscale_factor if is_spatial else 1))


@rule("pixel_unshuffle")
def pixel_unshuffle(func: Operator, x: Tensor, downscale_factor: int) -> Tensor:
    x, factor = sharded(x), downscale_factor
    if x.sharded_dim < x.ndim - 2:
        return locally(lambda local: func(local, factor), x, [x.ndim - 3])
    require(x.length % factor == 0)
    return sliding(x, factor, factor, 0, lambda local: func(local, factor))
