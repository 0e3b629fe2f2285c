"""The way of a token through its experts.

A token goes to each rank at most once, however many of its experts live there. That rank copies it
for each of them, and sums their results before it sends them back. No token is dropped. Every rank
builds the same autograd nodes, even if it has no tokens or no experts.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mindspeed_mm.backends.row_copies import RowCopies, count_keys
from mindspeed_mm.backends.torch_internals import not_compiled
from mindspeed_mm.backends.tracing import constant
from mindspeed_mm.parallel.exchanges.exchange import Exchange, Pieces
from mindspeed_mm.parallel.partition import Partition

from ._counts import exchange_counts
from .placement import Placement


class Experts(Protocol):
    """Maps rows that are sorted by this rank's experts to their results, times `weights`."""

    def __call__(
        self, rows: Tensor, counts: Tensor, weights: Tensor, *, host_counts: Sequence[int] | None
    ) -> Tensor: ...


def mix(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: Experts,
    placement: Placement,
    meanwhile: Callable[[], Tensor | None],
) -> tuple[Tensor, Tensor | None]:
    """Return the weighted sum of each token's experts, and the result of `meanwhile`.

    Args:
        tokens: `[n, d]`, which no other rank of the EP group passes too.
        choices: `[n, k]`, the experts of each token. They all differ.
        weights: `[n, k]`, in float32 or wider.
        meanwhile: work to do while the tokens are in flight.
    """
    if placement.group.size > 1:
        return _mix_over_ranks(tokens, choices, weights, experts, placement, meanwhile)
    copies, counts = RowCopies.for_all(choices), count_keys(choices, placement.experts.total)
    results = experts(copies.spread(tokens), counts, copies.pick(weights), host_counts=None)
    return copies.collect(results), meanwhile()


@not_compiled  # the sizes of its messages depend on the values
def _mix_over_ranks(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: Experts,
    placement: Placement,
    meanwhile: Callable[[], Tensor | None],
) -> tuple[Tensor, Tensor | None]:
    partition, group, _ = placement
    ranks, k = _ranks_to_visit(choices, partition), choices.shape[1]
    by_rank, by_expert = count_keys(ranks, group.size), count_keys(choices, partition.total)
    routes = torch.cat([weights, choices.to(weights.dtype)], 1)  # one message for both
    counts = exchange_counts(tokens, by_rank, by_expert, k, placement)
    if counts.needs_gradient:  # backward sends if a replica's image tower trains, and so must all
        tokens, routes = _needing_gradient(tokens), _needing_gradient(routes)
    visits = RowCopies.for_keys_below(ranks, group.size, counts.sent.total)
    sides = Pieces.tiles(0, counts.sent), Pieces.tiles(0, counts.received)
    dispatch = Exchange("dispatch", group, *sides, irregular=True)

    wait_for_routes = dispatch.start(visits.spread(routes))
    wait_for_tokens = dispatch.start(visits.spread(tokens))
    other = meanwhile()
    weights, choices = wait_for_routes().split(k, 1)
    mine = partition.span(group.rank)
    local = choices.detach().long() - mine.start
    local = local.masked_fill((local < 0) | (local >= mine.size), mine.size)
    copies = RowCopies.for_keys_below(local, mine.size, sum(counts.rows))

    rows = copies.spread(wait_for_tokens())
    results = experts(rows, counts.rows_on_device, copies.pick(weights), host_counts=counts.rows)
    return visits.collect(dispatch.adjoint()(copies.collect(results))), other


def _ranks_to_visit(choices: Tensor, partition: Partition) -> Tensor:
    """Return the rank of each choice, or the number of ranks if an earlier one goes there too."""
    owners = constant(_owners, choices, partition)
    ranks = owners.index_select(0, choices.flatten()).view_as(choices)
    is_repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
    return ranks.masked_fill(is_repeated, len(partition))


def _owners(partition: Partition, device: torch.device) -> Tensor:
    ranks = [rank for rank, size in enumerate(partition.sizes) for _ in range(size)]
    return torch.tensor(ranks, device=device)


def _needing_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_()
