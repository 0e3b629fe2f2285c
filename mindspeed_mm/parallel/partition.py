"""Who holds which tokens, heads or rows. An even split is one case of an uneven one. Internal."""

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
    """Consecutive runs of an axis: rank i holds `sizes[i]` items, possibly none."""

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(self.sizes))
        if not self.sizes or any(size < 0 for size in self.sizes):
            raise ValueError(f"A partition needs a size of 0 or more per rank, got {self.sizes}.")

    @classmethod
    def balanced(cls, total: int, parts: int) -> Partition:
        """Cut `total` items into `parts` runs; low ranks take the remainder."""
        if isinstance(total, float):
            raise TypeError(f"The length {total} must be an int.")
        # No branch on the remainder, so that one compiled graph serves every length.
        return cls(tuple((total + parts - 1 - i) // parts for i in range(parts)))

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def spans(self) -> tuple[Span, ...]:
        spans, start = [], 0
        for size in self.sizes:
            spans.append(Span(start, start + size))
            start = start + size
        return tuple(spans)

    def span(self, rank: int) -> Span:
        start = sum(self.sizes[:rank])
        return Span(start, start + self.sizes[rank])

    def subdivided(self, parts: int) -> Partition:
        """Cut each run into `parts` balanced runs."""
        return Partition(tuple(n for size in self.sizes for n in self.balanced(size, parts).sizes))

    def merged(self, count: int) -> Partition:
        """Join each `count` consecutive runs."""
        return Partition(tuple(sum(self.sizes[i : i + count]) for i in range(0, len(self), count)))

    def section(self, index: int, count: int) -> Partition:
        """Return the runs that make up run `index` of `merged(count)`."""
        return Partition(self.sizes[index * count : (index + 1) * count])

    def scaled(self, factor: int) -> Partition:
        return Partition(tuple(size * factor for size in self.sizes))
