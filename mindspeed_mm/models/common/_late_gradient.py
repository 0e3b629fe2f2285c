"""Delay a matmul's weight gradient, so that it overlaps with the communication of its input's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import will_backward_run
from mindspeed_mm.parallel.exchanges.steps import concatenated

Factors = tuple[Tensor, Sequence[Tensor]]  # a matmul's input, and the gradients of its results


class LateGradient:
    """Splits the backward of `F.linear` in two. An empty tensor orders the halves."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._factors: list[Factors | None] = []  # backward fills in each call's
        self._link = _WeightGradient.apply(weight, bias, self._factors)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
        self._factors.append(None)
        return _InputGradient.apply(x, self._link, weight, bias, parts, self._factors)


class _InputGradient(torch.autograd.Function):
    """Gives [parts, ..., features]: a matmul with each part of the weight, the last one first."""

    only_computes = True  # see parallel/gradients/_arrivals.py

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, weight: Tensor, bias: Tensor, parts: int, factors: list
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.factors, ctx.call = factors, len(factors) - 1
        rows, width = x.flatten(0, -2), len(weight) // parts
        out = x.new_empty(parts, *x.shape[:-1], width)
        for index, result in enumerate(out.flatten(1, -2).unbind()[::-1]):
            part = slice(index * width, (index + 1) * width)
            if bias is None:
                torch.mm(rows, weight[part].T, out=result)
            else:
                torch.addmm(bias[part], rows, weight[part].T, out=result)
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
            grad_x = _sum_of_matmuls(pairs).view(x.shape)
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
            grad_weight = concatenated([_sum_of_matmuls(each) for each in pairs], 0)
        if ctx.needs_input_grad[1]:
            sums = [reduce(torch.add, [grad.sum(0) for grad in part]) for part in by_part]
            grad_bias = concatenated(sums, 0)
        return grad_weight, grad_bias, None


def _sum_of_matmuls(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    total = torch.mm(*next(pairs))
    for pair in pairs:
        total.addmm_(*pair)
    return total
