"""A linear layer's arithmetic, apart from its module, so that it can be cut by heads and tokens.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.torch_internals import will_backward_run
from mindspeed_mm.parallel.exchanges.steps import concatenated

Factors = tuple[Tensor, Sequence[Tensor]]  # a matmul's input, and the gradients of its results


@dataclass(frozen=True)
class LowRank:
    """The term of a LoRA adapter."""

    down: Tensor
    up: Tensor
    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x.to(self.down.dtype), self.down) * self.scale, self.up)


@dataclass(frozen=True)
class Matmul:
    weight: Tensor
    bias: Tensor | None
    low_rank: LowRank | None = None
    late: _LateGradient | None = None

    def __call__(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """Multiply, or add the product of a matrix to `total`, an earlier result.

        Only the first term of such a sum may have a bias.
        """
        if total is not None:
            assert self.bias is None
            # Not in place: a selective checkpoint may have kept `total`.
            y = total.addmm(x.to(total.dtype), self.weight.T.to(total.dtype))
        elif self.late is not None:
            y = self.late.multiply(
                backends.autocast_inputs(x)[0], self.weight, self.bias, 1
            ).squeeze(0)
        else:
            y = F.linear(x, self.weight, self.bias)
        return y if self.low_rank is None else y + self.low_rank(x).to(y.dtype)

    def halves_swapped(self, x: Tensor) -> Tensor:
        """Return the second half of the product's features and then the first, as [2, ...]."""
        matmul = self if self.late is not None else self._split_backward()
        assert matmul.late is not None
        y = matmul.late.multiply(backends.autocast_inputs(x)[0], matmul.weight, matmul.bias, 2)
        if self.low_rank is None:
            return y
        down, up, scale = self.low_rank.down, self.low_rank.up, self.low_rank.scale
        term = LowRank(down, up.roll(len(up) // 2, 0), scale)(x).unflatten(-1, (2, y.shape[-1]))
        return y.add_(term.movedim(-2, 0))

    def split_outputs(self, sizes: list[int]) -> list[Matmul]:
        """Return matmuls that each give some of the output features."""
        if len(sizes) == 1:
            return [self]
        biases = [None] * len(sizes) if self.bias is None else self.bias.split(sizes)
        pieces = zip(self.weight.split(sizes), biases, self._low_ranks("up", sizes, 0), strict=True)
        return [Matmul(*piece) for piece in pieces]

    def split_inputs(self, sizes: list[int], with_bias: int) -> list[Matmul]:
        """Return matmuls that each read some of the input features, and add up to this one."""
        if len(sizes) == 1:
            return [self]
        biases = [self.bias if index == with_bias else None for index in range(len(sizes))]
        low_ranks = self._low_ranks("down", sizes, 1)
        pieces = zip(self.weight.split(sizes, 1), biases, low_ranks, strict=True)
        return [Matmul(*piece) for piece in pieces]

    def _low_ranks(self, factor: str, sizes: list[int], dim: int) -> list[LowRank | None]:
        if self.low_rank is None:
            return [None] * len(sizes)
        pieces = getattr(self.low_rank, factor).split(sizes, dim)
        return [replace(self.low_rank, **{factor: piece}) for piece in pieces]

    def with_late_weight_gradient(self) -> Matmul:
        """Return a matmul whose weight gets its gradient at this place in the graph.

        Call it between the starts and the waits of a gather. Backward then sends the gradients of
        all tokens first, and computes that of the weight while they are in flight.
        """
        trains = self.weight.requires_grad and torch.is_grad_enabled()
        return self._split_backward() if trains and not is_transformed() else self

    def _split_backward(self) -> Matmul:
        (weight,) = backends.autocast_inputs(self.weight)
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        return Matmul(weight, bias, self.low_rank, _LateGradient(weight, bias))


class _LateGradient:
    """Splits the backward of `F.linear` in two. An empty tensor orders the halves."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._factors: list[Factors | None] = []  # backward fills in each call's
        self._link = _WeightGradient.apply(weight, bias, self._factors)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
        self._factors.append(None)
        return _InputGradient.apply(x, self._link, weight, bias, parts, self._factors)


class _InputGradient(torch.autograd.Function):
    """Gives [parts, ..., features]: a product with each part of the weight, the last one first."""

    only_computes = True  # see parallel.arrivals

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, weight: Tensor, bias: Tensor, parts: int, factors: list
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.factors, ctx.call = factors, len(factors) - 1
        rows, width = x.flatten(0, -2), len(weight) // parts
        out = x.new_empty(parts, *x.shape[:-1], width)
        for index, product in enumerate(out.flatten(1, -2).unbind()[::-1]):
            part = slice(index * width, (index + 1) * width)
            if bias is None:
                torch.mm(rows, weight[part].T, out=product)
            else:
                torch.addmm(bias[part], rows, weight[part].T, out=product)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grads = grad.flatten(1, -2).unbind()[::-1]
        if ctx.needs_input_grad[1] and _is_read(ctx):
            ctx.factors[ctx.call] = x.flatten(0, -2), grads
        grad_x = None
        if ctx.needs_input_grad[0]:
            pairs = zip(grads, weight.tensor_split(len(grads)), strict=True)
            grad_x = _sum_of_products(pairs).view(x.shape)
        return grad_x, grad.new_empty(0), None, None, None, None


def _is_read(ctx: Any) -> bool:
    """Say whether an `_InputGradient` may leave its factors for the `_WeightGradient`.

    Under `create_graph` they lead back to the node that holds them, so unread they would never be
    freed. torch has no public way to ask whether this backward pass wants the weight's gradient.
    """
    link_node, _ = ctx.next_functions[1]
    return not torch.is_grad_enabled() or will_backward_run(link_node)


class _WeightGradient(torch.autograd.Function):
    only_computes = True

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, factors: list) -> Tensor:
        ctx.factors = factors
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, grads = zip(*ctx.factors, strict=True)
        ctx.factors[:] = [None] * len(inputs)
        by_part = list(zip(*grads, strict=True))
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            pairs = (zip([grad.T for grad in part], inputs, strict=True) for part in by_part)
            grad_weight = concatenated([_sum_of_products(each) for each in pairs], 0)
        if ctx.needs_input_grad[1]:
            sums = [reduce(torch.add, [grad.sum(0) for grad in part]) for part in by_part]
            grad_bias = concatenated(sums, 0)
        return grad_weight, grad_bias, None


def _sum_of_products(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    total = torch.mm(*next(pairs))
    for pair in pairs:
        total.addmm_(*pair)
    return total
