"""Sequence parallelism in a few steps, so that its collectives overlap the matmuls. Internal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

from . import transport
from .collectives import gathering
from .exchange import Exchange, Pieces

TokenWise = Callable[[Tensor], Tensor]  # gives the same for a token, whichever others come with it


def concatenated(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


class Steps:
    """The all-gather or reduce-scatter of a CP chunk over the TP ranks, in `count` steps.

    Step i moves the i-th slice of every rank's tokens, so that it is an even collective if the
    undivided one is. Where the library has no such collective, a rank's own tokens are not sent at
    all: they are a further step, which is multiplied first in a gather and last in a scatter.

    Attributes:
        rows: for each step, its tokens' places in the chunk.
    """

    def __init__(self, group: Group, partition: Partition, dim: int, count: int = 1) -> None:
        self.group, self.partition, self.dim = group, partition, dim
        self.overlaps = count > 1
        self.rows: list[list[Span]] = [[Span(0, partition.total)]]
        if not self.overlaps:
            return
        slices = partition.subdivided(count).spans
        self._slices = [slices[i::count] for i in range(count)]  # by step, then by rank
        self._keeps_own = not (
            transport.has_native_collectives(group) and len(set(partition.sizes)) == 1
        )
        skipped = group.rank if self._keeps_own else None
        self.rows = [[s for rank, s in enumerate(step) if rank != skipped] for step in self._slices]
        if self._keeps_own:
            self.rows.insert(0, [partition.span(group.rank)])

    def start_gather(self, x: Tensor) -> list[transport.Pending]:
        """Start all steps for this rank's tokens, and return a wait for each."""
        if not self.overlaps:
            return [gathering(self.dim, self.group, self.partition).start(x)]
        own = x.split([step[self.group.rank].size for step in self._slices], self.dim)
        waits = [gather.start(piece) for gather, piece in zip(self._gathers(), own, strict=True)]
        return [lambda: x, *waits] if self._keeps_own else waits

    def reduce_scatter(self, term: Callable[[int], Tensor]) -> Tensor:
        """Return this rank's tokens of a sum over the ranks. `term(i)` computes step i's rows."""
        if not self.overlaps:
            return gathering(self.dim, self.group, self.partition).adjoint()(term(0))
        scatters = enumerate((gather.adjoint() for gather in self._gathers()), self._keeps_own)
        waits = [scatter.start(term(step)) for step, scatter in scatters]
        own = term(0) if self._keeps_own else None
        total = torch.cat([wait() for wait in waits], self.dim)
        return total if own is None else total + own

    def split(self, chunk: Tensor) -> list[Tensor]:
        """Return each step's rows of the full chunk."""
        if not self.overlaps:
            return [chunk]
        places = self._places()
        pieces = chunk.split([self.rows[step][i].size for step, i in places], self.dim)
        by_place = dict(zip(places, pieces, strict=True))
        return [
            concatenated([by_place[step, i] for i in range(len(spans))], self.dim)
            for step, spans in enumerate(self.rows)
        ]

    def join(self, by_step: Sequence[Tensor]) -> Tensor:
        """Undo `split`."""
        if not self.overlaps:
            return by_step[0]
        pieces = [
            x.split([span.size for span in spans], self.dim) if len(spans) > 1 else [x]
            for x, spans in zip(by_step, self.rows, strict=True)
        ]
        return torch.cat([pieces[step][i] for step, i in self._places()], self.dim)

    def _places(self) -> list[tuple[int, int]]:
        """Return the step of each span and its index there, in the order of the chunk."""
        places = [(step, i) for step, spans in enumerate(self.rows) for i in range(len(spans))]
        return sorted(places, key=lambda place: self.rows[place[0]][place[1]])

    def _gathers(self) -> list[Exchange]:
        group, dim, gathers = self.group, self.dim, []
        for step in self._slices:
            sizes = [span.size for span in step]
            if not self._keeps_own:
                gathers.append(gathering(dim, group, Partition(tuple(sizes))))
                continue
            mine = Pieces.copies(dim, sizes[group.rank], group.size, skipped=group.rank)
            sizes[group.rank] = 0
            others = Pieces.tiles(dim, Partition(tuple(sizes)))
            gathers.append(Exchange("gather", group, mine, others, pairwise=True))
        return gathers


class Gathering:
    """A CP chunk that is in flight to this TP rank, and the functions that are to read it."""

    def __init__(self, steps: Steps, x: Tensor) -> None:
        self.steps, self._waits = steps, steps.start_gather(x)
        self._arrived: list[Tensor] = []
        self._readers: list[tuple[TokenWise, list[Tensor]]] = []

    def reader(self, function: TokenWise) -> Callable[[], Tensor]:
        """Return a call for `function` of the full chunk, to be made once and after `wait`."""
        results: list[Tensor] = []
        self._readers.append((function, results))

        def finish() -> Tensor:
            full = self.steps.join([*results, function(self._arrived[-1])])
            results.clear()
            return full

        return finish

    def wait(self) -> None:
        """Wait for each step, while the readers work on the one before."""
        for wait in self._waits:
            for function, results in self._readers if self._arrived else ():
                results.append(function(self._arrived[-1]))
            self._arrived.append(wait())
        self._waits = []

    def whole(self) -> Tensor:
        self.wait()
        return self.steps.join(self._arrived)
