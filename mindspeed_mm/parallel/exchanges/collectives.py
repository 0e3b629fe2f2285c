"""Collectives on activations. Each takes uneven and empty pieces; its backward is its adjoint.

Internal.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

from . import transport
from .asynchronous import Collective
from .exchange import Exchange, Pieces
from .linear_maps import identity, linear_map
from .transport import Pending


def gathering(dim: int, group: Group, partition: Partition) -> Exchange:
    mine = Pieces.copies(dim, partition.sizes[group.rank], group.size)
    return Exchange("gather", group, mine, Pieces.tiles(dim, partition))


def moving(dim: int, group: Group, held: Sequence[Span], wanted: Sequence[Span]) -> Exchange:
    """Return the exchange after which rank i has `wanted[i]` of an axis, where it had `held[i]`."""
    had, gets = held[group.rank], wanted[group.rank]
    split = Pieces(dim, had.size, tuple(span.within(had) for span in wanted))
    join = Pieces(dim, gets.size, tuple(span.within(gets) for span in held))
    return Exchange("move", group, split, join, pairwise=True)


@dataclass(frozen=True)
class AllReduce(Collective):
    """The sum over the ranks, which is its own adjoint."""

    group: Group
    name: str = "all_reduce"

    def adjoint(self) -> AllReduce:
        return self

    def start(self, x: Tensor) -> Pending:
        if self.group.size > 1 and torch.compiler.is_compiling():
            total = _CompiledAllReduce.apply(x, self.group)
            return lambda: total
        return super().start(x)

    def _launch(self, x: Tensor) -> Pending:
        return transport.all_reduce(x, "sum", self.group)


def all_gather(x: Tensor, dim: int, group: Group, partition: Partition) -> Tensor:
    """Concatenate the ranks' pieces, whose sizes along `dim` are `partition`."""
    return gathering(dim, group, partition)(x)


def reduce_scatter(x: Tensor, dim: int, group: Group, partition: Partition) -> Tensor:
    """Sum over the ranks, and keep this rank's piece along `dim`."""
    return gathering(dim, group, partition).adjoint()(x)


def repartition(x: Tensor, dim: int, group: Group, old: Partition, new: Partition) -> Tensor:
    """Move the borders between the ranks' pieces, keeping the order."""
    return x if old == new else moving(dim, group, old.spans, new.spans)(x)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Sum over the ranks."""
    return x if group.size == 1 else AllReduce(group)(x)


def all_reduce_max(x: Tensor, group: Group) -> Tensor:
    """Take the maximum over the ranks. The result has no gradient."""
    return x.detach() if group.size == 1 else transport.all_reduce(x.detach(), "max", group)()


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return `x`, and multiply its gradient by `factor`."""
    return x if factor == 1 else linear_map(x, identity, lambda grad: grad * factor)


class _CompiledAllReduce(torch.autograd.Function):
    """Older torch has no derivative for the operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return transport.all_reduce(x, "sum", group)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return transport.all_reduce(grad, "sum", ctx.group)(), None
