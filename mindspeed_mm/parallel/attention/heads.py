"""The attention heads that a rank holds. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index

import torch
from torch import Tensor

from mindspeed_mm.parallel.partition import Partition, Span


@dataclass(frozen=True)
class Heads:
    """A slice of the query heads. Query head i reads key/value head i // `ratio`."""

    query: Span
    ratio: int = 1

    @classmethod
    def joined(cls, slices: Sequence[Heads]) -> Heads:
        """Return consecutive slices as one."""
        return cls(Span(slices[0].query.start, slices[-1].query.stop), slices[0].ratio)

    def static(self) -> Heads:
        """Return these heads as constants of a compiled graph.

        Under FSDP, torch.compile takes a module's integers for symbols, and Inductor fails on them.
        """
        if not torch.compiler.is_compiling():
            return self
        return Heads(Span(index(self.query.start), index(self.query.stop)), index(self.ratio))

    @property
    def key_value(self) -> Span:
        """Just the key/value heads that these query heads read."""
        first = self.query.start // self.ratio
        return Span(first, -(-self.query.stop // self.ratio) if self.query.size else first)

    def divided(self, partition: Partition) -> tuple[Heads, ...]:
        return tuple(Heads(span.shifted(self.query.start), self.ratio) for span in partition.spans)

    def distributed(self, ranks: int) -> tuple[Heads, ...]:
        return self.divided(Partition.balanced(self.query.size, ranks))

    def grouped(self, count: int, ranks: int) -> tuple[Heads, ...]:
        """Return `count` slices that share no KV head. `ranks` divides all but the last."""
        rounds = Partition.balanced(-(-self.key_value.size // ranks), count)
        spans = (span.shifted(self.key_value.start) for span in rounds.scaled(ranks).spans)
        sizes = (span.scaled(self.ratio).within(self.query).size for span in spans)
        return self.divided(Partition(tuple(sizes)))

    def for_kernel(self, x: Tensor) -> Tensor:
        """Return keys or values [..., h, e] in which each head serves equally many query heads.

        Kernels know no other grouping. It fails where a rank holds only a part of a group.
        """
        first, last = self.key_value
        readers = [Span(i, i + 1).scaled(self.ratio).within(self.query) for i in range(first, last)]
        if len({span.size for span in readers}) <= 1:
            return x
        heads = zip(x.split(1, dim=-2), readers, strict=True)
        return torch.cat([head for head, span in heads for _ in range(span.size)], dim=-2)
