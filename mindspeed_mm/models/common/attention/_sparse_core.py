"""The cores of skip-sparse attention, which move its groups into the batch.

The pattern repeats every n * n tokens. So once the borders between the ranks of a ring are
multiples of that, each rank can move its groups into the batch alone, and what is left is dense
attention. Ulysses needs no such step, since it gives each rank the full sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.models.common.streams import in_rank_order, joined
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention.core import KernelOptions, SoftmaxCore
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.exchanges.collectives import repartition
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.partition import Span


@dataclass(frozen=True)
class Pattern:
    """Token i belongs to group (i // slice_size) % groups."""

    groups: int
    slice_size: int

    def padded(self, length: int) -> int:
        return length + -length % self.groups**2

    def regroup(self, x: Tensor) -> Tensor:
        """Map [s, b, ...] to [s / groups, (groups b), ...]."""
        x = x.unflatten(
            0, (x.shape[0] // (self.groups * self.slice_size), self.groups, self.slice_size)
        )
        return x.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def restore(self, x: Tensor) -> Tensor:
        x = x.unflatten(1, (self.groups, -1)).unflatten(
            0, (x.shape[0] // self.slice_size, self.slice_size)
        )
        return x.transpose(1, 2).flatten(0, 2)

    def members(self, length: int, device: torch.device | str) -> Tensor:
        """Return [groups, tokens]: the positions in each group, those of the padding too."""
        return self.regroup(torch.arange(self.padded(length), device=device)[:, None]).T


class Regrouping:
    """Moves the groups of one sequence into the batch, after Ulysses' all-to-all.

    Args:
        chunks: the CP ranks' chunks of the sequence.

    Attributes:
        rows: how the regrouped sequence is sharded over the ranks of the ring.
    """

    def __init__(self, pattern: Pattern, parallel: ParallelContext, chunks: Partition) -> None:
        self.pattern, self._ring, period = pattern, parallel.groups.ring, pattern.groups**2
        self._padding = pattern.padded(chunks.total) - chunks.total
        *others, last = chunks.merged(len(chunks) // self._ring.size).sizes
        self._held = Partition((*others, last + self._padding))
        periods = Partition.balanced(self._held.total // period, self._ring.size)
        self._aligned, self.rows = periods.scaled(period), periods.scaled(pattern.groups)

    def regroup(self, x: Tensor) -> Tensor:
        if self._padding:
            rows = self._padding if self._ring.rank == self._ring.size - 1 else 0
            x = torch.cat([x, x.new_zeros(rows, *x.shape[1:])])
        return self.pattern.regroup(repartition(x, 0, self._ring, self._held, self._aligned))

    def restore(self, x: Tensor, length: int) -> Tensor:
        x = self.pattern.restore(x)
        return repartition(x, 0, self._ring, self._aligned, self._held)[:length]


class SparseCore(SoftmaxCore):
    """Dense attention within the groups. `mask` is that of the regrouped batch."""

    def __init__(
        self,
        pattern: Pattern,
        parallel: ParallelContext,
        heads: Heads,
        queries: Partition,
        keys: Partition,
        mask: AttentionMask,
        options: KernelOptions,
    ) -> None:
        super().__init__(parallel, heads, queries, keys, AttentionMask(), options)
        self._of_queries, self._of_keys = (
            Regrouping(pattern, parallel, x) for x in (queries, keys)
        )
        chunks = self._of_queries.rows.subdivided(self.ulysses.size)
        self._dense = SoftmaxCore(parallel, heads, chunks, chunks, mask, options)

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qkv = [self._of_queries.regroup(q), *(self._of_keys.regroup(x) for x in (k, v))]
        return self._of_queries.restore(self._dense.attend(heads, *qkv), len(q))

    def can_attend_rows(self, rows: Sequence[Span]) -> bool:
        return False


class SparseJointCore(SoftmaxCore):
    """Dense attention within each group of a video, to which all of a text is appended.

    Each CP rank gives its chunk of the video, then its chunk of the text. The text gets the mean of
    its results in the groups.

    Args:
        mask: that of the regrouped batch. For each rank of the ring in turn, it has that rank's
            `regrouping.rows`, then its part of the text.
    """

    def __init__(
        self,
        regrouping: Regrouping,
        parallel: ParallelContext,
        heads: Heads,
        video: Partition,
        text: Partition,
        mask: AttentionMask,
        options: KernelOptions,
    ) -> None:
        both = joined(video, text)
        super().__init__(parallel, heads, both, both, AttentionMask(), options)
        self._regrouping, size, ring = regrouping, self.ulysses.size, parallel.groups.ring
        self._video, self._text = (chunks.section(ring.rank, size) for chunks in (video, text))
        chunks = joined(regrouping.rows, text.merged(size)).subdivided(size)
        self._dense = SoftmaxCore(parallel, heads, chunks, chunks, mask, options)

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = self._dense.attend(heads, *(self._regrouped(x) for x in (q, k, v)))
        video, text = out.split([len(out) - self._text.total, self._text.total])
        video = self._regrouping.restore(video, self._video.total)
        text = text.unflatten(1, (self._regrouping.pattern.groups, q.shape[1])).mean(1)
        return in_rank_order(torch.cat([video, text.to(video.dtype)]), 0, self._video, self._text)

    def can_attend_rows(self, rows: Sequence[Span]) -> bool:
        return False

    def _regrouped(self, x: Tensor) -> Tensor:
        by_rank = zip(self._video.sizes, self._text.sizes, strict=True)
        pieces = x.split([size for sizes in by_rank for size in sizes])
        video, text = concatenated(pieces[::2], 0), concatenated(pieces[1::2], 0)
        copies = text.repeat(1, self._regrouping.pattern.groups, 1, 1)
        return torch.cat([self._regrouping.regroup(video), copies])
