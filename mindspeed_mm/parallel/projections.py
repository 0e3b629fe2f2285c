"""The weights of an attention layer, in a form that a schedule can cut by heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm import backends

from .attention import QKV
from .heads import Heads


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None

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
        prepare: splits the heads of projected queries, keys and values, normalises and rotates.
        prepares_groups: whether `prepare` is right for some of this rank's heads at a time.
    """

    head_dim: int
    key_value_heads: int
    q: Projection
    k: Projection
    v: Projection
    out: Tensor
    prepare: Callable[[Heads, Tensor, Tensor, Tensor], QKV]
    prepares_groups: bool

    def split(self, groups: Sequence[Heads]) -> list[Layer]:
        query = [heads.query.size * self.head_dim for heads in groups]
        key_value = [heads.key_value.size * self.head_dim for heads in groups]
        outs = self.out.split(query, 1) if len(groups) > 1 else [self.out]
        parts = self.q.split(query), self.k.split(key_value), self.v.split(key_value), outs
        return [self._replace(q=q, k=k, v=v, out=out) for q, k, v, out in zip(*parts, strict=True)]


def project_together(x: Tensor, *projections: Projection) -> list[Tensor]:
    """Apply several projections in one product, since those of a few heads are narrow and slow."""
    weights = [projection.weight for projection in projections]
    stacked = _StackedProduct.apply(*backends.autocast_inputs(x, *weights))
    results = stacked.split([len(weight) for weight in weights], -1)
    pairs = zip(results, projections, strict=True)
    return [y if bias is None else y + bias.to(y.dtype) for y, (_, bias) in pairs]


def sum_of_products(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Sum `F.linear(x, weight)` over the pairs, taking each only when the last one is done."""
    x, weight = next(pairs)
    total = F.linear(x.flatten(0, -2), weight)
    for x, weight in pairs:
        total.addmm_(x.flatten(0, -2).to(total.dtype), weight.T.to(total.dtype))
    return total.unflatten(0, x.shape[:-1])


class _StackedProduct(torch.autograd.Function):
    """`F.linear(x, cat(weights))`, without keeping a second copy of the weights for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return F.linear(x, torch.cat(weights))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_x = grad @ torch.cat(weights) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:]):
            return grad_x, *[None] * len(weights)
        stacked = grad.flatten(0, -2).T @ x.flatten(0, -2)
        return grad_x, *stacked.split([len(weight) for weight in weights])
