"""A linear function as an autograd node that has derivatives of every kind. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import is_transformed

Map = Callable[[Tensor], Tensor]


def linear_map(x: Tensor, forward: Map, backward: Map, shortcut: Map | None = None) -> Tensor:
    """Return `forward(x)`, with the gradient `backward(grad)`.

    Each of the two is the other's derivative, also where `backward` is not the adjoint but scales
    it by a convention. Second derivatives and Jacobian-vector products then apply that scale as
    often as a gradient does.

    Args:
        shortcut: gives `forward(x)` for this `x`, at less cost.
    """
    node = _TransformedLinearMap if is_transformed() else _LinearMap
    return node.apply(x, shortcut or forward, (forward, backward))


def identity(x: Tensor) -> Tensor:
    return x


def _fresh(y: Tensor) -> Tensor:
    # No view in eager mode: autograd forbids in-place ops on a Function's views and their bases.
    return y.view_as(y) if torch.compiler.is_compiling() else y.detach()


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Map, maps: tuple[Map, Map]) -> Tensor:
        ctx.maps = maps
        return _fresh(compute(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        forward, backward = ctx.maps
        if torch.is_grad_enabled() or is_transformed():
            return linear_map(grad, backward, forward), None, None
        return backward(grad), None, None


class _TransformedLinearMap(_LinearMap):
    """The form that `torch.func` and forward mode need. It is slower, and does not compile."""

    @staticmethod
    def forward(x: Tensor, compute: Map, _: tuple[Map, Map]) -> Tensor:  # type: ignore[override]
        return _fresh(compute(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.maps = inputs[2]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return linear_map(tangent, *ctx.maps)

    @staticmethod
    def vmap(
        _: Any, dims: tuple[Any, ...], x: Tensor, compute: Map, maps: tuple[Map, Map]
    ) -> tuple[Tensor, int]:
        samples = x.unbind(dims[0])
        return torch.stack([linear_map(sample, *maps, compute) for sample in samples]), 0
