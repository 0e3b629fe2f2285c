"""The one way in which activations move between ranks.

An exchange splits the local tensor into a piece per rank, sends them, and joins the pieces that it
receives, adding where they overlap. All-gather, reduce-scatter and the Ulysses all-to-all differ
only in their pieces. The adjoint of an exchange swaps its split and its join.

Internal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

from . import transport
from .asynchronous import Collective
from .transport import Pending

_ADJOINTS = {"gather": "reduce_scatter", "reduce_scatter": "gather"}


@dataclass(frozen=True)
class Pieces:
    """A span per rank, along one dim of a tensor that is `length` long there."""

    dim: int
    length: int
    spans: tuple[Span, ...]
    # Stated, not derived from the spans: comparing symbolic sizes would specialise a graph.
    kind: Literal["tiles", "copies", "any"] = "any"
    holders: int = 0  # how many spans are copies; the others are empty

    @classmethod
    def tiles(cls, dim: int, partition: Partition) -> Pieces:
        return cls(dim, partition.total, partition.spans, "tiles")

    @classmethod
    def copies(cls, dim: int, length: int, count: int, skipped: int | None = None) -> Pieces:
        spans = tuple(Span(0, 0 if rank == skipped else length) for rank in range(count))
        return cls(dim, length, spans, "copies", count - (skipped is not None))

    @property
    def are_even(self) -> bool:
        return all(span.size == self.spans[0].size for span in self.spans[1:])


@dataclass(frozen=True)
class Exchange(Collective):
    """Send piece i of `split` to rank i; put what rank i sends at piece i of `join`.

    Attributes:
        pairwise: whether pieces go by sends and receives. That suits an exchange in which some
            pairs of ranks have nothing for each other, so that no rank knows all sizes.
        irregular: whether the sizes differ from rank to rank. Pieces that are even here then say
            nothing of the others' pieces.
    """

    name: str
    group: Group
    split: Pieces
    join: Pieces
    pairwise: bool = False
    irregular: bool = False

    def adjoint(self) -> Exchange:
        name = _ADJOINTS.get(self.name, f"{self.name}.adjoint")
        return Exchange(name, self.group, self.join, self.split, self.pairwise, self.irregular)

    def _launch(self, x: Tensor) -> Pending:
        if self.split.kind == "copies" and self._suits_native_collective(self.join):
            received = transport.all_gather(x.contiguous().view(-1), self.group)
        elif self.join.kind == "copies" and self._suits_native_collective(self.split):
            summed = transport.reduce_scatter(self._packed(x), self.group)
            shape = self._incoming_shapes(x)[0]
            return lambda: summed().view(shape)
        elif self.pairwise and transport.has_point_to_point(self.group, x):
            received = self._send_pairwise(x)
        elif self._needs_no_sizes():
            received = transport.even_all_to_all(self._packed(x), self.group)
        else:
            outgoing = [
                math.prod(_resized(x.shape, self.split.dim, s.size)) for s in self.split.spans
            ]
            incoming = [math.prod(shape) for shape in self._incoming_shapes(x)]
            received = transport.all_to_all(self._packed(x), outgoing, incoming, self.group)
        shapes = self._incoming_shapes(x)
        return lambda: self._joined(received(), shapes)

    def _suits_native_collective(self, tiles: Pieces) -> bool:
        """Whether the library's own gather or reduce-scatter applies, which knows the topology."""
        native = not self.pairwise and transport.has_native_collectives(self.group)
        return native and tiles.kind == "tiles" and tiles.are_even

    def _needs_no_sizes(self) -> bool:
        # The traceable operator takes sizes.
        if self.pairwise or self.irregular or torch.compiler.is_compiling():
            return False
        return self.split.are_even and self.join.are_even

    def _incoming_shapes(self, x: Tensor) -> list[list[int]]:
        split, join = self.split, self.join
        mine = _resized(x.shape, split.dim, split.spans[self.group.rank].size)
        return [_resized(mine, join.dim, span.size) for span in join.spans]

    def _send_pairwise(self, x: Tensor) -> Pending:
        sizes = [math.prod(shape) for shape in self._incoming_shapes(x)]
        flat, x = x.new_empty(sum(sizes)), x.contiguous()
        incoming = dict(enumerate(flat.split(sizes)))
        outgoing = dict(enumerate(s.of(x, self.split.dim).contiguous() for s in self.split.spans))
        own, kept = incoming.pop(self.group.rank), outgoing.pop(self.group.rank)
        own.copy_(kept.view(-1))
        return transport.send_and_receive(outgoing, incoming, flat, self.group)

    def _packed(self, x: Tensor) -> Tensor:
        """Lay the pieces end to end, copying each element at most once."""
        split, dim = self.split, self.split.dim % x.dim()
        if split.kind == "tiles" and dim == 0:
            return x.contiguous().view(-1)
        if torch.compiler.is_compiling():
            return torch.cat([span.of(x, dim).reshape(-1) for span in split.spans])
        if split.kind == "tiles" and split.are_even:  # one kernel
            by_rank = x.unflatten(dim, (len(split.spans), split.spans[0].size))
            return by_rank.movedim(dim, 0).contiguous().view(-1)
        pieces = [span.of(x, dim) for span in split.spans]
        sizes = [piece.numel() for piece in pieces]
        flat = x.new_empty(sum(sizes))
        for target, piece in zip(flat.split(sizes), pieces, strict=True):
            target.view(piece.shape).copy_(piece)
        return flat

    def _joined(self, flat: Tensor, shapes: list[list[int]]) -> Tensor:
        join = self.join
        shape = _resized(shapes[0], join.dim, join.length)
        if join.kind == "copies" and join.holders > 1:
            # With the dtype stated, CUDA's autocast does not widen the result.
            return flat.view(join.holders, *shape).sum(0, dtype=flat.dtype)
        if join.kind == "copies" or (join.kind == "tiles" and join.dim == 0):
            return flat.view(shape)
        slices = flat.split([math.prod(shape) for shape in shapes])
        pieces = [x.view(shape) for x, shape in zip(slices, shapes, strict=True)]
        if join.kind == "tiles":
            return torch.cat(pieces, join.dim)
        joined = flat.new_zeros(shape)
        for span, piece in zip(join.spans, pieces, strict=True):
            span.of(joined, join.dim).add_(piece)
        return joined


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized
