"""Divide the scores of a block mask into other blocks than its own. Internal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .table import FULL, PARTIAL, BlockTable, Kinds, MaskMod


class Regridded(NamedTuple):
    """The least and the greatest kind among the old blocks that each new block overlaps."""

    least: Kinds
    most: Kinds

    @property
    def kinds(self) -> Kinds:
        return np.where(self.least == self.most, self.most, np.uint8(PARTIAL))

    def mod_suffices(self, kinds: Kinds) -> bool:
        """Say whether the blocks that are partial in `kinds` overlap only partial ones."""
        return bool(((kinds != PARTIAL) | (self.least == PARTIAL) & (self.most == PARTIAL)).all())


def regrid(
    kinds: Kinds, rows: NDArray[Any], columns: NDArray[Any], block_size: tuple[int, int]
) -> Regridded:
    """Make blocks of queries and keys, each of which is given by the index of its old block."""
    least = most = kinds
    for dim, old, size in zip((2, 3), (rows, columns), block_size, strict=True):
        borders = np.arange(0, len(old), size)
        starts = np.union1d(borders, np.flatnonzero(np.diff(old)) + 1)
        firsts = np.searchsorted(starts, borders)
        least = np.minimum.reduceat(least.take(old[starts], dim), firsts, dim)
        most = np.maximum.reduceat(most.take(old[starts], dim), firsts, dim)
    return Regridded(least, most)


def valid_everywhere(mask_mod: MaskMod, table: BlockTable) -> MaskMod:
    """Return a `mask_mod` that is also right in the full and in the hidden blocks."""
    kinds = table.remembered("kinds", lambda: table.on_device(table.kinds.ravel()))
    (samples, heads, rows, columns), (height, width) = table.kinds.shape, table.block_size

    def by_block(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        owner = (sample if samples > 1 else 0) * heads + (head if heads > 1 else 0)
        kind = kinds[(owner * rows + query // height) * columns + key // width]
        return (kind == FULL) | ((kind == PARTIAL) & mask_mod(sample, head, query, key))

    return by_block
