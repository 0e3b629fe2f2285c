"""Which rank holds each position of a sharded dim.

An ownership is a list of runs, so its size does not follow the length. There is one object for each
value. Comparing two, or looking up what was derived from one, therefore takes constant time.

Internal.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple
from weakref import WeakValueDictionary

from mindspeed_mm.parallel.partition import Partition, Span

remembered = lru_cache(maxsize=4096)

_MOST_RUNS = 2**16  # beyond this, the bookkeeping would cost more than a gather


class Run(NamedTuple):
    """Consecutive positions on one rank."""

    rank: int
    size: int


_known: WeakValueDictionary[tuple[int, tuple[Run, ...]], Ownership] = WeakValueDictionary()


class Ownership:
    """A rank holds its positions in their global order. Get one from `of` or `balanced`."""

    def __init__(self, runs: tuple[Run, ...], ranks: int) -> None:
        self.runs, self.ranks = runs, ranks
        self._starts = list(accumulate((run.size for run in runs), initial=0))
        self.length = self._starts[-1]
        sizes, self._local_starts = [0] * ranks, []
        for rank, size in runs:
            self._local_starts.append(sizes[rank])
            sizes[rank] += size
        self.partition = Partition(tuple(sizes))

    @classmethod
    def of(cls, runs: Iterable[tuple[int, int]], ranks: int) -> Ownership:
        by_rank = groupby((run for run in runs if run[1]), key=lambda run: run[0])
        merged = tuple(Run(rank, sum(size for _, size in group)) for rank, group in by_rank)
        return _known.setdefault((ranks, merged), cls(merged, ranks))

    @staticmethod
    @remembered
    def balanced(length: int, ranks: int) -> Ownership:
        return Ownership.of(enumerate(Partition.balanced(length, ranks).sizes), ranks)

    @staticmethod
    @remembered
    def joined(*parts: Ownership) -> Ownership:
        return Ownership.of((run for part in parts for run in part.runs), parts[0].ranks)

    @cached_property
    def is_in_rank_order(self) -> bool:
        """Whether the ranks' slices, laid end to end, are the full dim."""
        ranks = [run.rank for run in self.runs]
        return ranks == sorted(ranks)

    @cached_property
    def spans(self) -> tuple[tuple[Span, ...], ...]:
        """The global positions of each rank."""
        spans: list[list[Span]] = [[] for _ in range(self.ranks)]
        for (rank, size), start in zip(self.runs, self._starts, strict=False):
            spans[rank].append(Span(start, start + size))
        return tuple(map(tuple, spans))

    def locate(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Yield the pieces of a global span, each as a rank and its local span there."""
        index = bisect_right(self._starts, span.start) - 1
        while span.size and self._starts[index] < span.stop:
            inside = span.within(Span(self._starts[index], self._starts[index + 1]))
            yield self.runs[index].rank, inside.shifted(self._local_starts[index])
            index += 1

    @remembered
    def sliced(self, span: Span) -> Ownership:
        return Ownership.of(((rank, piece.size) for rank, piece in self.locate(span)), self.ranks)

    def local_span(self, span: Span, rank: int) -> Span:
        """Return where a rank holds its part of a global span."""
        start = self.sliced(Span(0, span.start)).partition.sizes[rank]
        return Span(start, start + self.sliced(span).partition.sizes[rank])

    @remembered
    def scaled(self, factor: int) -> Ownership:
        """Return the ownership after each position has become `factor` neighbours."""
        return Ownership.of(((rank, size * factor) for rank, size in self.runs), self.ranks)

    @remembered
    def tiled(self, count: int) -> Ownership:
        """Return the ownership of `count` copies, laid end to end."""
        if len(self.runs) == 1:
            return self.scaled(count)
        return Ownership.of(self.runs * count, self.ranks)

    @remembered
    def extended(self, before: int, after: int) -> Ownership:
        """Return the ownership in which new positions at each end go to the rank that holds it."""
        first, last = self.runs[0].rank, self.runs[-1].rank
        return Ownership.of([(first, before), *self.runs, (last, after)], self.ranks)

    @remembered
    def reshaped(self, stride: int, length: int, new_stride: int) -> Ownership | None:
        """Return the ownership of a dim of a reshaped tensor, if that dim alone decides the rank.

        Args:
            stride: the elements behind one position of this dim, in row-major order.
            length: the size of the new dim.
            new_stride: the elements behind one position of the new dim.
        """
        if len(self.runs) == 1:
            return Ownership.of([(self.runs[0].rank, length)], self.ranks)
        elements = self.scaled(stride)
        period = math.gcd(elements.length, length * new_stride)
        unit = elements.sliced(Span(0, period))
        old_count, new_count = elements.length // period, length * new_stride // period
        if (len(unit.runs) - 1) * max(old_count, new_count) > _MOST_RUNS:
            return None
        if _any_remainder(unit.runs, new_stride) or unit.tiled(old_count) is not elements:
            return None
        runs = ((rank, size // new_stride) for rank, size in unit.runs)
        return Ownership.of(runs, self.ranks).tiled(new_count)


def _any_remainder(runs: Sequence[Run], divisor: int) -> bool:
    return any(run.size % divisor for run in runs)
