"""The usual block masks of multimodal models, built without an `s x s` tensor.

Each function returns torch's `BlockMask`, for the full sequence. Pass it as the `mask` of any
attention layer, on every rank. Build it once, and use it for all layers and steps of that shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends.block_sparse.table import BlockTable, Kinds, refuse_planning
from mindspeed_mm.backends.block_sparse.variants import block_ends, kinds_of_spans, kinds_where
from mindspeed_mm.backends.torch_internals import not_compiled
from mindspeed_mm.parallel.settings import check_counts

__all__ = ["frame_causal_mask", "neighborhood_mask", "span_causal_mask"]

_PAIRS_AT_ONCE = 2**22


@not_compiled
def frame_causal_mask(
    frames: int,
    tokens_per_frame: int,
    *,
    window: int | None = None,
    keep_first: int = 0,
    block_size: int = 128,
    device: torch.device | str | None = None,
) -> BlockMask:
    """Let each token see all of its own frame, and earlier frames but no later one.

    For a model that generates several frames at a time, count those as one frame.

    Args:
        frames: the number of frames. Their tokens follow one another.
        tokens_per_frame: the number of tokens in each.
        window: how many frames a token sees, counting its own. None means all earlier ones.
        keep_first: how many frames at the start stay visible after they have left the window.
        block_size: the side of a block, in tokens.
        device: that of the layers. None means torch's default device.
    """
    reach = frames if window is None else window
    check_counts(frames=frames, tokens_per_frame=tokens_per_frame, window=reach)
    check_counts(block_size=block_size)
    if not isinstance(keep_first, int) or keep_first < 0:
        raise ValueError(f"keep_first={keep_first!r} must be a number of frames, from 0 up.")

    length = frames * tokens_per_frame
    first, last = (ends // tokens_per_frame for ends in block_ends(length, block_size))
    earliest, latest = first[:, None], last[:, None]  # among a block's queries
    sees_some = (first <= latest) & ((last > earliest - reach) | (first < keep_first))
    all_in_reach = (np.maximum(first, keep_first) > latest - reach) | (last < keep_first)
    kinds = kinds_where(sees_some, (last <= earliest) & all_in_reach)
    sees = partial(_in_frames, tokens_per_frame, reach, keep_first)
    return _table(kinds[None], length, block_size, device).as_block_mask(sees)


@not_compiled
def neighborhood_mask(
    grid: Sequence[int],
    window: Sequence[int],
    *,
    block_size: int = 128,
    device: torch.device | str | None = None,
) -> BlockMask:
    """Let each token of a grid see a box of tokens around it.

    At a border the box moves inwards rather than shrink, as in neighborhood attention. So every
    token sees equally many.

    Args:
        grid: the size of each axis, such as `(frames, rows, columns)`. The tokens are in row-major
            order.
        window: the size of the box on each axis, which is cut to the grid's. With an even size, a
            token sees one more before it than after it.
        block_size: the side of a block, in tokens.
        device: that of the layers. None means torch's default device.
    """
    if not grid or len(grid) != len(window):
        raise ValueError(
            f"grid={list(grid)} and window={list(window)} need one size for each axis."
        )
    for size, width in zip(grid, window, strict=True):
        check_counts(grid=size, window=width, block_size=block_size)
    axes = [
        (math.prod(grid[axis + 1 :]), size, min(width, size))
        for axis, (size, width) in enumerate(zip(grid, window, strict=True))
    ]

    kinds = _neighborhood_kinds(axes, block_size)
    table = _table(kinds[None], math.prod(grid), block_size, device)
    return table.as_block_mask(partial(_in_box, axes))


@not_compiled
def span_causal_mask(span_ids: Tensor, *, block_size: int = 128) -> BlockMask:
    """Make text causal, except within spans whose tokens all see one another, such as images.

    Use it with a layer that is not `causal` itself. The host reads `span_ids` once.

    Args:
        span_ids: `[s]` or `[b, s]`, integers or booleans, on the device of the layers. Consecutive
            tokens with the same id are a span, unless that id is 0.
        block_size: the side of a block, in tokens.
    """
    check_counts(block_size=block_size)
    if span_ids.dim() not in (1, 2) or span_ids.is_floating_point() or not span_ids.numel():
        raise ValueError(
            f"span_ids is {list(span_ids.shape)} of {span_ids.dtype}. Pass integers or booleans of "
            "[tokens] or [batch, tokens], which are 0 outside the spans."
        )
    refuse_planning(span_ids)
    ids = np.atleast_2d(span_ids.cpu().numpy())
    samples, length = ids.shape
    continues = np.pad((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0), [(0, 0), (0, 1)])
    own_stops = np.where(continues, length, np.arange(length) + 1)
    stops = np.minimum.accumulate(own_stops[:, ::-1], 1)[:, ::-1]
    kinds = kinds_of_spans(np.stack([0 * stops, stops]), length, (block_size, block_size))
    table = _table(kinds, length, block_size, span_ids.device)
    return table.as_block_mask(
        partial(_before_stop, table.on_device(stops if samples > 1 else stops[0]))
    )


# The masks' `mask_mod`s. Unlike closures, they can be pickled.


def _in_frames(
    size: int, reach: int, kept: int, sample: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    own, other = query // size, key // size
    return (other <= own) & ((other > own - reach) | (other < kept))


def _in_box(
    axes: list[tuple[int, int, int]], sample: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    visible = torch.ones_like(key, dtype=torch.bool)
    for stride, size, width in axes:
        start = _box_start(_coordinate(query, stride, size), size, width)
        other = _coordinate(key, stride, size)
        visible = visible & (other >= start) & (other < start + width)
    return visible


def _before_stop(stops: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key < (stops[query] if stops.dim() == 1 else stops[sample, query])


def _table(kinds: Kinds, length: int, size: int, device: torch.device | str | None) -> BlockTable:
    """`kinds` is [b or 1, blocks, blocks]."""
    exact_device = torch.empty(0, device=device).device  # with its index
    return BlockTable(kinds[:, None], (size, size), (length, length), exact_device)


def _coordinate(index: Any, stride: int, size: int) -> Any:
    return index // stride - index // (stride * size) * size  # torch_npu's `%` issues a warning


def _box_start(position: Any, size: int, width: int) -> Any:
    return (position - width // 2).clip(0, size - width)


def _neighborhood_kinds(axes: list[tuple[int, int, int]], block_size: int) -> Kinds:
    """Compare runs of tokens that lie in one block and in one row, since those are boxes too."""
    length, row = axes[0][0] * axes[0][1], axes[-1][1]
    firsts = np.union1d(np.arange(0, length, block_size), np.arange(0, length, row))
    lasts = np.append(firsts[1:], length) - 1
    runs_of_blocks = np.flatnonzero(firsts % block_size == 0)

    def compare(queries: slice) -> tuple[NDArray[Any], NDArray[Any]]:
        sees_some, sees_all = np.ones((2, len(firsts[queries]), len(firsts)), dtype=bool)
        for stride, size, width in axes:
            low, high = _coordinate(firsts, stride, size), _coordinate(lasts, stride, size)
            earliest, latest = (_box_start(x[queries, None], size, width) for x in (low, high))
            sees_some &= (high >= earliest) & (low < latest + width)
            sees_all &= (low >= latest) & (high < earliest + width)
        return by_block(sees_some, sees_all, 1)

    def by_block(sees_some: Any, sees_all: Any, dim: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return (
            np.logical_or.reduceat(sees_some, runs_of_blocks, dim),
            np.logical_and.reduceat(sees_all, runs_of_blocks, dim),
        )

    step = max(_PAIRS_AT_ONCE // len(firsts), 1)
    parts = [compare(slice(first, first + step)) for first in range(0, len(firsts), step)]
    sees_some, sees_all = map(np.concatenate, zip(*parts, strict=True))
    return kinds_where(*by_block(sees_some, sees_all, 0))
