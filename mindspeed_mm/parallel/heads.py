"""Which attention heads a rank holds, and which key/value heads those read."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .partition import Partition, Span


@dataclass(frozen=True)
class Heads:
    """A run of query heads. Query head i reads key/value head i // `ratio`."""

    query: Span
    ratio: int = 1

    @property
    def key_value(self) -> Span:
        """Just the key/value heads that these query heads read."""
        first = self.query.start // self.ratio
        return Span(first, -(-self.query.stop // self.ratio) if self.query.size else first)

    def divided(self, partition: Partition) -> tuple[Heads, ...]:
        return tuple(Heads(span.shifted(self.query.start), self.ratio) for span in partition.spans)

    def dealt(self, ranks: int) -> tuple[Heads, ...]:
        return self.divided(Partition.balanced(self.query.size, ranks))

    def select(self, q: Tensor, k: Tensor, v: Tensor, part: Heads) -> tuple[Tensor, Tensor, Tensor]:
        """Return the views of [s, b, h, e] tensors with these heads that hold those of `part`."""
        key_value = part.key_value.within(self.key_value)
        return part.query.within(self.query).of(q, 2), key_value.of(k, 2), key_value.of(v, 2)

    def for_kernel(self, x: Tensor) -> Tensor:
        """Return keys or values [..., h, e] in which each head serves equally many query heads.

        Kernels know no other grouping. It fails where a rank's border cuts through a group.
        """
        first, last = self.key_value
        readers = [Span(i, i + 1).scaled(self.ratio).within(self.query) for i in range(first, last)]
        if len({span.size for span in readers}) <= 1:
            return x
        heads = zip(x.split(1, dim=-2), readers, strict=True)
        return torch.cat([head for head, span in heads for _ in range(span.size)], dim=-2)
