"""The part of a block mask that one call of a kernel works on. Internal."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.nn.attention.flex_attention import BlockMask

from .captures import Captures
from .regridding import Regridded, regrid
from .table import HIDDEN, BlockTable, Kinds, MaskMod

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class BlockPattern:
    """Consecutive heads, queries and keys of a block mask, and all its samples.

    Attributes:
        source: the caller's mask, if its lists hold the same as the table.
    """

    table: BlockTable
    mask_mod: MaskMod
    source: BlockMask | None
    captures: Captures
    heads: range
    rows: range
    columns: range

    @classmethod
    def of(
        cls, table: BlockTable, mask_mod: MaskMod, heads: int, source: BlockMask | None = None
    ) -> BlockPattern:
        spans = map(range, (heads, *table.lengths))
        return cls(table, mask_mod, source, Captures(mask_mod, table), *spans)

    def of_heads(self, heads: range) -> BlockPattern:
        return replace(self, heads=self.heads[heads.start : heads.stop])

    def cropped(self, top: int, bottom: int, left: int, right: int) -> BlockPattern:
        return replace(self, rows=self.rows[top:bottom], columns=self.columns[left:right])

    @property
    def kinds(self) -> Kinds:
        """The mask's own blocks that lie in this part, wholly or not. See `borders`."""
        rows, columns = map(_blocks_of, (self.rows, self.columns), self.table.block_size)
        return self._kinds_of_heads[:, :, rows, columns]

    @property
    def borders(self) -> list[NDArray[Any]]:
        """Where the rows and the columns of `kinds` begin and end, counted from this part's corner.

        The outermost may lie outside it.
        """
        return [
            np.arange((blocks := _blocks_of(span, size)).start, blocks.stop + 1) * size - span.start
            for span, size in zip((self.rows, self.columns), self.table.block_size, strict=True)
        ]

    def is_all(self, kind: int) -> bool:
        return self.remembered(("is all", kind), lambda: bool((self.kinds == kind).all()))

    def visible(self) -> int:
        """Count the scores in blocks that are not hidden, as a mean over samples and heads."""

        def count() -> int:
            spans = zip(self.borders, (self.rows, self.columns), strict=True)
            heights, widths = (np.diff(borders.clip(0, len(span))) for borders, span in spans)
            by_head = (self.kinds != HIDDEN).reshape(-1, len(heights), len(widths))
            total = np.einsum("nrc,r,c->", by_head, heights, widths)
            return int(total) // max(len(by_head), 1)

        return self.remembered("visible", count)

    def in_blocks_of(self, block_size: tuple[int, int]) -> Regridded:
        """Divide this part into blocks of another size, which begin at its corner."""
        rows, columns = (
            np.arange(span.start, span.stop) // size - span.start // size
            for span, size in zip((self.rows, self.columns), self.table.block_size, strict=True)
        )
        return regrid(self.kinds, rows, columns, block_size)

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for all parts that have these blocks. It must not use the mod."""
        heads = self.heads if self.table.kinds.shape[1] > 1 else None
        return self.table.remembered((key, heads, self.rows, self.columns), compute)

    @property
    def _kinds_of_heads(self) -> Kinds:
        kinds = self.table.kinds
        return kinds if kinds.shape[1] == 1 else kinds[:, self.heads.start : self.heads.stop]


def _blocks_of(span: range, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))
