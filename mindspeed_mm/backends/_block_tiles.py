"""Compute a block mask with a kernel that knows none, on just the keys that each query block sees.

Consecutive query blocks that see the same make one strip. It has a tile for its full blocks, and
one for its partial blocks, whose mask is written out while the tile is computed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._tiling import Strip, Tile
from .block_sparse.evaluation import hidden_scores
from .block_sparse.pattern import BlockPattern
from .block_sparse.table import FULL, PARTIAL
from .kernel import Kernel
from .mask import AttentionMask, Box

_NO_MASK = AttentionMask()
_USUAL_KEYS = 4096  # with fewer keys in its written-out mask, a strip may have more rows


class _Gather(NamedTuple):
    """Keys that are not consecutive, as blocks of which the first and the last may be cut."""

    starts: Tensor
    block_size: int
    kept: slice

    def positions(self) -> Tensor:
        within = torch.arange(self.block_size, device=self.starts.device)
        return (self.starts[:, None] + within).flatten()[self.kept]


class _Blocks(NamedTuple):
    """What a tile covers. It is planned once for all layers."""

    box: Box
    sample: int | None
    head: int | None
    is_partial: bool
    gather: _Gather | None


@dataclass(frozen=True, kw_only=True)
class BlockTile(Tile):
    """Blocks of one kind, for one sample or all, and for one head or all."""

    blocks: _Blocks
    pattern: BlockPattern
    batch: int

    @property
    def size(self) -> tuple[int, int]:
        (rows, keys), gather = self.box.size, self.blocks.gather
        return rows, keys if gather is None else gather.kept.stop - gather.kept.start

    @property
    def has_tensor(self) -> bool:
        return self.blocks.is_partial

    @property
    def gathers(self) -> bool:
        return self.blocks.gather is not None

    def is_whole(self, sq: int, sk: int) -> bool:
        return self.blocks.head is None and not self.gathers and super().is_whole(sq, sk)

    def rows(self, x: Tensor) -> Tensor:
        return self._of_head(super().rows(x))

    def keys(self, x: Tensor) -> Tensor:
        around = self._of_head(super().keys(x))
        if self.blocks.gather is None:
            return around
        rows, index = self._as_rows(x, self.blocks.gather)
        return rows.index_select(0, index).view(self.size[1], *around.shape[1:])

    def add_to_keys(self, total: Tensor, term: Tensor) -> None:
        if self.blocks.gather is None:
            super().add_to_keys(total, term)
            return
        rows, index = self._as_rows(total, self.blocks.gather)
        rows.index_add_(0, index, term.to(total.dtype).reshape(len(index), -1))

    def kernel_mask(self, device: torch.device) -> AttentionMask:
        if not self.blocks.is_partial:
            return _NO_MASK
        pattern, (top, bottom, left, right), head = self.pattern, self.box, self.blocks.head
        gather, first = self.blocks.gather, pattern.columns.start
        keys = torch.arange(left, right, device=device) if gather is None else gather.positions()
        heads = pattern.heads if head is None else pattern.heads[head : head + 1]
        scores = self.samples or range(self.batch), heads, pattern.rows[top:bottom], keys + first
        return AttentionMask(hidden_scores(pattern.mask_mod, *scores))

    def _head_in(self, x: Tensor) -> int | None:
        """Return the head of queries, or of keys or values, that the tile reads."""
        head = self.blocks.head
        return None if head is None else head * x.shape[2] // len(self.pattern.heads)

    def _of_head(self, x: Tensor) -> Tensor:
        head = self._head_in(x)
        return x if head is None else x[:, :, head : head + 1]

    def _as_rows(self, x: Tensor, gather: _Gather) -> tuple[Tensor, Tensor]:
        """View contiguous keys as a matrix, and find our rows. Indexing a slice would copy it."""
        index, sample, head = gather.positions(), self.blocks.sample, self._head_in(x)
        if sample is None and head is None:
            return x.flatten(1), index
        samples = torch.arange(self.batch, device=x.device) if sample is None else sample
        index = (index[:, None] * self.batch + samples).flatten()
        if head is None:
            return x.flatten(2).flatten(0, 1), index
        return x.flatten(0, 2), index * x.shape[2] + head


def plan_blocks(kernel: Kernel, pattern: BlockPattern, batch: int) -> list[Strip]:
    strips = pattern.remembered(("strips", kernel.strip_rows), lambda: _plan(kernel, pattern))

    def tile(blocks: _Blocks) -> Tile:
        samples = None if blocks.sample is None else range(blocks.sample, blocks.sample + 1)
        return BlockTile(blocks.box, _NO_MASK, samples, blocks=blocks, pattern=pattern, batch=batch)

    return [[tile(blocks) for blocks in strip] for strip in strips]


def _plan(kernel: Kernel, pattern: BlockPattern) -> list[list[_Blocks]]:
    kinds, (row_borders, key_borders) = pattern.kinds, pattern.borders
    rows, (samples, heads) = row_borders.clip(0, len(pattern.rows)).tolist(), kinds.shape[:2]
    strips = []
    for sample, head in product(range(samples), range(heads)):
        owner = sample if samples > 1 else None, head if heads > 1 else None
        own = kinds[sample, head]
        changes = np.flatnonzero((own[1:] != own[:-1]).any(1)) + 1
        for first, stop in pairwise([0, *changes, len(own)]):
            starts = {kind: key_borders[:-1][own[first] == kind] for kind in (FULL, PARTIAL)}
            keys = {kind: _keys_of(pattern, each) for kind, each in starts.items() if len(each)}
            masked = len(starts[PARTIAL]) * pattern.table.block_size[1]
            for top, bottom in _rows_of_strips(kernel, rows[first], rows[stop], masked):
                strip = [
                    _Blocks(Box(top, bottom, left, right), *owner, kind == PARTIAL, gather)
                    for kind, (left, right, gather) in keys.items()
                ]
                strips.append(strip)
    return [strip for strip in strips if strip]


def _keys_of(pattern: BlockPattern, starts: NDArray[Any]) -> tuple[int, int, _Gather | None]:
    """Return the columns around blocks of keys, and how to gather them if they have gaps."""
    size, first, last = pattern.table.block_size[1], int(starts[0]), int(starts[-1])
    left, right = max(first, 0), min(last + size, len(pattern.columns))
    if last - first == (len(starts) - 1) * size:
        return left, right, None
    kept = slice(left - first, (len(starts) - 1) * size + right - last)
    return left, right, _Gather(pattern.table.on_device(starts), size, kept)


def _rows_of_strips(
    kernel: Kernel, top: int, bottom: int, masked: int
) -> Iterator[tuple[int, int]]:
    """Split rows that have `masked` keys in partial blocks, so that their mask stays small."""
    most = kernel.strip_rows * max(_USUAL_KEYS // masked, 1) if masked else bottom - top
    return pairwise([*range(top, bottom, most), bottom])
