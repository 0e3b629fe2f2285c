"""Which rank holds which tokens, heads or rows. Internal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """The indices from `start` up to `stop`. Unlike in a `range`, both may be symbolic."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, x: Tensor, dim: int) -> Tensor:
        """Return the view of `x` that this span covers."""
        return x.narrow(dim, self.start, self.size)

    def shifted(self, offset: int) -> Span:
        return Span(self.start + offset, self.stop + offset)

    def scaled(self, factor: int) -> Span:
        return Span(self.start * factor, self.stop * factor)

    def within(self, outer: Span) -> Span:
        """Return the part inside `outer`, counted from the start of `outer`."""
        start, stop = (min(max(i - outer.start, 0), outer.size) for i in self)
        return Span(start, stop)


@dataclass(frozen=True)
class Partition:
    """How one dim of a tensor is sharded: each rank holds one contiguous slice, in rank order.

    The slices may differ in size, and may be empty. `ParallelContext.partition` gives the partition
    of a sequence. No method communicates.

    Args:
        sizes: The number of items that each rank holds.
    """

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(self.sizes))
        if not self.sizes or any(size < 0 for size in self.sizes):
            raise ValueError(f"A partition needs a size of 0 or more per rank, got {self.sizes}.")

    @classmethod
    def balanced(cls, total: int, parts: int) -> Partition:
        """Return the most even partition. The first ranks take one more item where needed.

        Args:
            total: The number of items.
            parts: The number of slices.
        """
        if isinstance(total, float):
            raise TypeError(f"The length {total} must be an int.")
        # No branch on the remainder, so that one compiled graph serves every length.
        return cls(tuple((total + parts - 1 - i) // parts for i in range(parts)))

    def __len__(self) -> int:
        """Return the number of slices."""
        return len(self.sizes)

    @property
    def total(self) -> int:
        """The number of items in all slices together."""
        return sum(self.sizes)

    @property
    def spans(self) -> tuple[Span, ...]:
        """The `(start, stop)` of each slice, as named tuples."""
        spans, start = [], 0
        for size in self.sizes:
            spans.append(Span(start, start + size))
            start = start + size
        return tuple(spans)

    def span(self, rank: int) -> Span:
        """Return the `(start, stop)` of one rank's slice, as a named tuple."""
        start = sum(self.sizes[:rank])
        return Span(start, start + self.sizes[rank])

    def subdivided(self, parts: int) -> Partition:
        """Return the partition in which each slice is divided into `parts` balanced slices."""
        return Partition(tuple(n for size in self.sizes for n in self.balanced(size, parts).sizes))

    def merged(self, count: int) -> Partition:
        """Return the partition in which every `count` consecutive slices are joined into one."""
        return Partition(tuple(sum(self.sizes[i : i + count]) for i in range(0, len(self), count)))

    def section(self, index: int, count: int) -> Partition:
        """Return the partition of just those slices that `merged(count)` joins into one.

        Args:
            index: Which slice of `merged(count)` to look into.
            count: How many consecutive slices form one section.
        """
        return Partition(self.sizes[index * count : (index + 1) * count])

    def scaled(self, factor: int) -> Partition:
        """Return the partition with each size multiplied by `factor`, as from heads to features."""
        return Partition(tuple(size * factor for size in self.sizes))
