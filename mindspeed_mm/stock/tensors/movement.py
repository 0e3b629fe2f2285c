"""Move the positions of a sharded dim between ranks. The tensors here are plain. Internal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.parallel.exchanges import collectives
from mindspeed_mm.parallel.exchanges.exchange import Exchange, Pieces
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

from .ownership import Ownership, remembered

Wanted = tuple[tuple[Span, ...], ...]  # for each rank, the global spans that it is to get

_FEW_SPANS = 8  # more take one kernel with an index, rather than a copy each


class Selection:
    """Some spans of a dim, laid end to end."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans: list[Span] = []
        for span in spans:
            if self.spans and self.spans[-1].stop == span.start:
                self.spans[-1] = Span(self.spans[-1].start, span.stop)
            elif span.size:
                self.spans.append(span)
        self._indices: dict[torch.device, Tensor] = {}

    def of(self, x: Tensor, dim: int) -> Tensor:
        if len(self.spans) > _FEW_SPANS:
            return x.index_select(dim, self.index(x.device))
        parts = [_part(x, dim, span) for span in self.spans or [Span(0, 0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            with torch.inference_mode(False):  # it outlives this pass, and autograd may save it
                parts = [torch.arange(*span, device="cpu") for span in self.spans or [Span(0, 0)]]
                (self._indices[device],) = to_device([torch.cat(parts)], device)
        return self._indices[device]


def _part(x: Tensor, dim: int, span: Span) -> Tensor:
    return x if span.size == x.shape[dim] else span.of(x, dim)


@remembered
def positions_of(ownership: Ownership, rank: int) -> Selection:
    """Return what takes a rank's slice from the full tensor."""
    return Selection(ownership.spans[rank])


@remembered
def rank_order(ownership: Ownership) -> Selection:
    """Return what sorts the full tensor by rank."""
    return Selection(span for spans in ownership.spans for span in spans)


@remembered
def _natural_order(ownership: Ownership) -> Selection:
    starts = [span.start for span in ownership.partition.spans]
    pieces = ownership.locate(Span(0, ownership.length))
    return Selection(span.shifted(starts[rank]) for rank, span in pieces)


def gather(local: Tensor, dim: int, ownership: Ownership, group: Group) -> Tensor:
    """Return the full tensor, contiguous and in memory of its own."""
    if group.size == 1:
        return local.clone(memory_format=torch.contiguous_format)
    by_rank = _send(collectives.gathering(dim, group, ownership.partition), local)
    return _natural_order(ownership).of(by_rank, dim).contiguous()


def add_up(local: Tensor, group: Group) -> Tensor:
    """Return the sum of the ranks' terms."""
    return _send(collectives.AllReduce(group), local)


def _send(collective: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Not every collective library knows booleans and complex numbers."""
    if x.is_complex():
        return torch.view_as_complex(collective(torch.view_as_real(x.resolve_conj())))
    return collective(x.byte()).bool() if x.dtype == torch.bool else collective(x)


@dataclass(frozen=True)
class _Plan:
    """What one rank does in a `fetch`.

    Attributes:
        outgoing: its local positions that others want, by the rank that wants them.
        pieces: what it wants, as spans of its local tensor (0) or of what it receives (1).
        pooled: the same, as spans of those two laid end to end.
    """

    sends: bool  # whether any rank does
    outgoing: Selection
    sent: Partition
    received: Partition
    pieces: list[tuple[int, Span]]
    pooled: Selection


def _plan(ownership: Ownership, wanted: Wanted, rank: int) -> _Plan:
    located = [[piece for span in spans for piece in ownership.locate(span)] for spans in wanted]
    outgoing = [
        [span for holder, span in pieces if holder == rank != peer]
        for peer, pieces in enumerate(located)
    ]
    sizes = [0] * ownership.ranks
    for holder, span in located[rank]:
        sizes[holder] += span.size * (holder != rank)
    received = Partition(tuple(sizes))
    cursors, pieces = [span.start for span in received.spans], []
    for holder, span in located[rank]:
        pieces.append(
            (0, span) if holder == rank else (1, Span(0, span.size).shifted(cursors[holder]))
        )
        cursors[holder] += span.size
    held = ownership.partition.sizes[rank]
    return _Plan(
        sends=any(holder != peer for peer, each in enumerate(located) for holder, _ in each),
        outgoing=Selection(span for spans in outgoing for span in spans),
        sent=Partition(tuple(sum(span.size for span in spans) for spans in outgoing)),
        received=received,
        pieces=pieces,
        pooled=Selection(span.shifted(source * held) for source, span in pieces),
    )


_plan_for_spans = remembered(_plan)


@remembered
def _plan_for_ownership(old: Ownership, new: Ownership, rank: int) -> _Plan:
    return _plan(old, new.spans, rank)


def fetch(local: Tensor, dim: int, held: Ownership, wanted: Wanted, group: Group) -> list[Tensor]:
    """Return this rank's wanted positions, in parts to concatenate. Several ranks may want one."""
    return _carry_out(_plan_for_spans(held, wanted, group.rank), local, dim, group)


def reshard(local: Tensor, dim: int, old: Ownership, new: Ownership, group: Group) -> Tensor:
    """Return this rank's slice under another ownership. Only what changes its rank is sent."""
    if old is new:
        return local
    return torch.cat(_carry_out(_plan_for_ownership(old, new, group.rank), local, dim, group), dim)


def _carry_out(plan: _Plan, local: Tensor, dim: int, group: Group) -> list[Tensor]:
    sources = [local]
    if plan.sends:
        split, join = Pieces.tiles(dim, plan.sent), Pieces.tiles(dim, plan.received)
        exchange = Exchange("move", group, split, join, pairwise=True)
        sources.append(_send(exchange, plan.outgoing.of(local, dim)))
    if len(plan.pieces) > _FEW_SPANS:
        return [plan.pooled.of(torch.cat(sources, dim), dim)]
    # An unused source stays in the graph, or this rank would miss an exchange in backward.
    unused = set(range(len(sources))).difference(source for source, _ in plan.pieces)
    pieces = [*plan.pieces, *((source, Span(0, 0)) for source in sorted(unused))]
    return [_part(sources[source], dim, span) for source, span in pieces]
