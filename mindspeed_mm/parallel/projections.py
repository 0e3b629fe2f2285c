"""The weights of an attention layer, in a form that a schedule can cut by heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .attention import QKV
from .heads import Heads

QUERY, KEY, VALUE = range(3)


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def split(self, rows: list[int]) -> list[Projection]:
        if len(rows) == 1:
            return [self]
        biases = [None] * len(rows) if self.bias is None else self.bias.split(rows)
        return [Projection(*pair) for pair in zip(self.weight.split(rows), biases, strict=True)]


class Layer(NamedTuple):
    """An attention layer, as far as a schedule needs to know it.

    Attributes:
        key_value_heads: of all TP ranks together.
        out: this rank's columns of the output weight.
        prepare: splits the heads of a projected QUERY, KEY or VALUE, normalises and rotates.
        prepares_groups: whether `prepare` is right for some of this rank's heads at a time.
    """

    head_dim: int
    key_value_heads: int
    q: Projection
    k: Projection
    v: Projection
    out: Tensor
    prepare: Callable[[int, Heads, Tensor], Tensor]
    prepares_groups: bool

    def prepared(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        prepare = self.prepare
        return prepare(QUERY, heads, q), prepare(KEY, heads, k), prepare(VALUE, heads, v)

    def split(self, groups: Sequence[Heads]) -> list[Layer]:
        query = [heads.query.size * self.head_dim for heads in groups]
        key_value = [heads.key_value.size * self.head_dim for heads in groups]
        outs = self.out.split(query, 1) if len(groups) > 1 else [self.out]
        parts = self.q.split(query), self.k.split(key_value), self.v.split(key_value), outs
        return [self._replace(q=q, k=k, v=v, out=out) for q, k, v, out in zip(*parts, strict=True)]


def sum_of_products(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Sum `F.linear(x, weight)` over the pairs, taking each only when the last one is done."""
    x, weight = next(pairs)
    total = F.linear(x.flatten(0, -2), weight)
    for x, weight in pairs:
        total.addmm_(x.flatten(0, -2).to(total.dtype), weight.T.to(total.dtype))
    return total.unflatten(0, x.shape[:-1])
