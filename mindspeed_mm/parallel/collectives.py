"""Collectives on activations. Each takes uneven and empty pieces; its backward is its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends import profiler_range

from .exchange import Exchange, Pieces
from .group import Group
from .partition import Partition, Span


def gathering(dim: int, group: Group, partition: Partition) -> Exchange:
    mine = Pieces.copies(dim, partition.sizes[group.rank], group.size)
    return Exchange("gather", group, mine, Pieces.tiles(dim, partition))


def scattering(dim: int, group: Group, partition: Partition) -> Exchange:
    gather = gathering(dim, group, partition)
    return Exchange("reduce_scatter", group, gather.join, gather.cut)


def moving(dim: int, group: Group, held: Sequence[Span], wanted: Sequence[Span]) -> Exchange:
    """Return the exchange after which rank i has `wanted[i]` of an axis, where it had `held[i]`."""
    had, gets = held[group.rank], wanted[group.rank]
    cut = Pieces(dim, had.size, tuple(span.within(had) for span in wanted))
    join = Pieces(dim, gets.size, tuple(span.within(gets) for span in held))
    return Exchange("move", group, cut, join)


def shifting(dim: int, group: Group, step: int, sent: int, received: int, name: str) -> Exchange:
    """Return the exchange in which each rank sends its tensor to the rank `step` further on."""

    def only(peer: int, size: int) -> Pieces:
        sizes = tuple(size if rank == peer % group.size else 0 for rank in range(group.size))
        return Pieces.tiles(dim, Partition(sizes))

    return Exchange(name, group, only(group.rank + step, sent), only(group.rank - step, received))


def all_gather(x: Tensor, dim: int, group: Group, partition: Partition) -> Tensor:
    """Concatenate the ranks' pieces, whose sizes along `dim` are `partition`."""
    return gathering(dim, group, partition)(x)


def reduce_scatter(x: Tensor, dim: int, group: Group, partition: Partition) -> Tensor:
    """Sum over the ranks, and keep this rank's piece along `dim`."""
    return scattering(dim, group, partition)(x)


def repartition(x: Tensor, dim: int, group: Group, old: Partition, new: Partition) -> Tensor:
    """Move the borders between the ranks' pieces, keeping the order."""
    return x if old == new else moving(dim, group, old.spans, new.spans)(x)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Sum over the ranks."""
    return x if group.size == 1 else _AllReduce.apply(x, group)


def all_reduce_max(x: Tensor, group: Group) -> Tensor:
    """Take the maximum over the ranks. The result has no gradient."""
    return x.detach() if group.size == 1 else _reduced(x.detach(), "max", group)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return `x`, and multiply its gradient by `factor`."""
    return x if factor == 1 else _ScaleGradient.apply(x, factor)


def _reduced(x: Tensor, operation: str, group: Group) -> Tensor:
    collectives = torch.ops._c10d_functional
    with profiler_range("mindspeed_mm::all_reduce"):
        reduced = collectives.all_reduce(x.contiguous(), operation, group.name)
        return collectives.wait_tensor(reduced)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _reduced(x, "sum", group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x) if torch.compiler.is_compiling() else x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
