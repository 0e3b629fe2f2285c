"""How many tokens go where. Reading that is a mixture's only wait for the device."""

from __future__ import annotations

import math
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.tracing import constant, has_values
from mindspeed_mm.parallel.exchanges import transport
from mindspeed_mm.parallel.mesh.agreement import require_same
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition

from .placement import Placement

_HEADER = 3  # numbers that describe the call, before the counts
_SAME_CALL = (
    "The ranks that share experts must build the same mixtures in the same order, and call them "
    "together and in the same way."
)


class Gradient(IntEnum):
    """What a rank's tokens need in backward."""

    DISABLED = 0
    NOT_NEEDED = 1
    NEEDED = 2

    @classmethod
    def of(cls, x: Tensor) -> Gradient:
        if not torch.is_grad_enabled():
            return cls.DISABLED
        return cls.NEEDED if x.requires_grad else cls.NOT_NEEDED


class Counts(NamedTuple):
    """What this rank has learnt from all ranks of the EP group.

    Attributes:
        sent: how many tokens it sends to each rank.
        received: how many it gets from each rank.
        rows: how many rows each of its experts gets.
        rows_on_device: the same.
        needs_gradient: whether the tokens of any rank do.
    """

    sent: Partition
    received: Partition
    rows: list[int]
    rows_on_device: Tensor
    needs_gradient: bool


def exchange_counts(
    tokens: Tensor, by_rank: Tensor, by_expert: Tensor, k: int, placement: Placement
) -> Counts:
    """Tell all ranks how many of these tokens visit each rank, and how many pick each expert."""
    experts, group, mixture = placement
    form = constant(_integers, by_rank, Gradient.of(tokens), tokens.itemsize * tokens.shape[1])
    own = torch.cat([form.new_full((1,), mixture), form, by_rank, by_expert])
    table = transport.all_gather(own, group)().view(group.size, -1)
    mine = experts.span(group.rank).shifted(_HEADER + group.size)
    on_device = mine.of(table, 1).sum(0)
    if not has_values(table):
        return _expected(tokens, k, experts, group, on_device)
    host = table.cpu()
    headers = host[:, :_HEADER].tolist()
    needs_gradient = any(gradient == Gradient.NEEDED for _, gradient, _ in headers)
    facts = [
        {"number of the mixture": number, "grad mode": bool(gradient), "size of a token": size}
        for number, gradient, size in headers
    ]
    require_same(group, facts, _SAME_CALL)
    visits = host[:, _HEADER:][:, : group.size]
    sent, received = (tuple(x[group.rank].tolist()) for x in (visits, visits.T))
    rows = mine.of(host, 1).sum(0).tolist()
    return Counts(Partition(sent), Partition(received), rows, on_device, needs_gradient)


def _integers(*values: int, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _expected(tokens: Tensor, k: int, experts: Partition, group: Group, rows: Tensor) -> Counts:
    """A plan has only shapes. It assumes that all experts are equally likely."""
    total, held = experts.total, experts.sizes[group.rank]
    ways = math.comb(total, k)
    visits = (len(tokens) * (ways - math.comb(total - size, k)) for size in experts.sizes)
    # Rounding each count up could make more visits than there are picks.
    ends = [0, *(-(-so_far // ways) for so_far in accumulate(visits))]
    sent = Partition(tuple(stop - start for start, stop in pairwise(ends)))
    received = Partition((sent.sizes[group.rank],) * group.size)
    picks = min(len(tokens) * group.size * held * k // total, received.total * k)
    sizes = list(Partition.balanced(picks, held).sizes) if held else []
    return Counts(sent, received, sizes, rows, needs_gradient=False)
