"""The one way in which activations move between ranks.

An exchange cuts the local tensor into a piece per rank, sends them, and joins the pieces that it
receives, adding where they overlap. Gather, reduce-scatter, the Ulysses all-to-all and a step of
the ring differ only in their pieces. The adjoint of an exchange swaps its cut and its join.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from mindspeed_mm.backends import profiler_range

from .group import Group
from .partition import Partition, Span

_collectives = torch.ops._c10d_functional

Pending = Callable[[], Tensor]  # waits for a tensor that is on its way, and returns it


@dataclass(frozen=True)
class Pieces:
    """A span per rank, along one dim of a tensor that is `length` long there."""

    dim: int
    length: int
    spans: tuple[Span, ...]
    # Stated, not derived from the spans: comparing symbolic sizes would specialise a graph.
    kind: Literal["tiles", "copies", "any"] = "any"

    @classmethod
    def tiles(cls, dim: int, partition: Partition) -> Pieces:
        return cls(dim, partition.total, partition.spans, "tiles")

    @classmethod
    def copies(cls, dim: int, length: int, count: int) -> Pieces:
        return cls(dim, length, (Span(0, length),) * count, "copies")


@dataclass(frozen=True)
class Exchange:
    """Send piece i of `cut` to rank i; put what rank i sends at piece i of `join`."""

    name: str
    group: Group
    cut: Pieces
    join: Pieces

    def __call__(self, x: Tensor) -> Tensor:
        """Run the exchange, under autograd."""
        if self.group.size == 1 or torch.compiler.is_compiling():
            return self.launch(x)()  # a compiler derives the backward from the operators
        return _Exchange.apply(x, self)

    def start(self, x: Tensor) -> Pending:
        """Start the exchange under autograd. What runs before the wait overlaps it, both ways."""
        if self.group.size == 1 or torch.compiler.is_compiling():
            result = self(x)  # a compiler places the waits itself
            return lambda: result
        mailbox = _Mailbox()
        link = _Start.apply(x, self, mailbox)
        return lambda: _Wait.apply(link, self, mailbox)

    def adjoint(self) -> Exchange:
        return Exchange(f"{self.name}.adjoint", self.group, self.join, self.cut)

    def launch(self, x: Tensor) -> Pending:
        """Start the exchange outside autograd."""
        if self.group.size == 1:
            return lambda: x
        mine = _resized(x.shape, self.cut.dim, self.cut.spans[self.group.rank].size)
        shapes = [_resized(mine, self.join.dim, span.size) for span in self.join.spans]
        with profiler_range(f"mindspeed_mm::{self.name}.start"):
            received = self._send(x, [math.prod(shape) for shape in shapes])

        def finish() -> Tensor:
            with profiler_range(f"mindspeed_mm::{self.name}.wait"):
                return self._join(_collectives.wait_tensor(received), shapes)

        return finish

    def _send(self, x: Tensor, incoming: list[int]) -> Tensor:
        size, name = self.group.size, self.group.name
        if self.cut.kind == "copies" and self._suits_native_collective(self.join):
            return _collectives.all_gather_into_tensor(x.contiguous().view(-1), size, name)
        cut = self.cut
        outgoing = [math.prod(_resized(x.shape, cut.dim, span.size)) for span in cut.spans]
        if cut.kind == "tiles" and cut.dim == 0:
            flat = x.contiguous().view(-1)
        else:
            flat = _packed([span.of(x, cut.dim) for span in cut.spans], outgoing)
        if self.join.kind == "copies" and self._suits_native_collective(self.cut):
            return _collectives.reduce_scatter_tensor(flat, "sum", size, name)
        if torch.compiler.is_compiling():
            return all_to_all_single_autograd(flat, incoming, outgoing, name)  # type: ignore[arg-type]
        return _collectives.all_to_all_single(flat, incoming, outgoing, name)

    def _suits_native_collective(self, tiles: Pieces) -> bool:
        """Whether the library's own gather or reduce-scatter applies, which knows the topology."""
        if torch.compiler.is_compiling() or not has_native_collectives(self.group):
            return False
        return tiles.kind == "tiles" and len({span.size for span in tiles.spans}) == 1

    def _join(self, flat: Tensor, shapes: list[list[int]]) -> Tensor:
        join = self.join
        shape = _resized(shapes[0], join.dim, join.length)
        if join.kind == "copies":
            terms = 1 if self._suits_native_collective(self.cut) else self.group.size
            return flat.view(shape) if terms == 1 else flat.view(terms, *shape).sum(0)
        if join.kind == "tiles" and join.dim == 0:
            return flat.view(shape)
        runs = flat.split([math.prod(shape) for shape in shapes])
        pieces = [run.view(shape) for run, shape in zip(runs, shapes, strict=True)]
        if join.kind == "tiles":
            return torch.cat(pieces, join.dim)
        joined = flat.new_zeros(shape)
        for span, piece in zip(join.spans, pieces, strict=True):
            span.of(joined, join.dim).add_(piece)
        return joined


def has_native_collectives(group: Group) -> bool:
    # Gloo's reduce-scatter moves twice the needed bytes. HCCL documents powers of two only.
    return "ccl" in group.backend and group.size & (group.size - 1) == 0


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def _packed(pieces: list[Tensor], sizes: list[int]) -> Tensor:
    """Lay strided pieces end to end, copying each once."""
    if torch.compiler.is_compiling():
        return torch.cat([piece.reshape(-1) for piece in pieces])
    flat = pieces[0].new_empty(sum(sizes))
    for run, piece in zip(flat.split(sizes), pieces, strict=True):
        run.view(piece.shape).copy_(piece)
    return flat


def _standalone(x: Tensor) -> Tensor:
    """Cut a result's tie to its buffer: autograd forbids in-place ops on a Function's views."""
    return x.detach()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return _standalone(exchange.launch(x)())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.adjoint()(grad), None


class _Mailbox(list[Pending]):
    def __del__(self) -> None:
        # Recomputation stops at its last saved tensor, and torch holds unawaited buffers for ever.
        for wait in self:
            with suppress(RuntimeError):
                wait()


class _Start(torch.autograd.Function):
    """Starts an exchange in forward, and waits for its adjoint in backward.

    The data passes to `_Wait` by the mailbox; the empty tensor between the two only orders them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange, mailbox: _Mailbox) -> Tensor:
        ctx.mailbox = mailbox
        mailbox.append(exchange.launch(x))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.mailbox.pop()(), None, None


class _Wait(torch.autograd.Function):
    """Waits for an exchange in forward, and starts its adjoint in backward."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: Exchange, mailbox: _Mailbox) -> Tensor:
        ctx.exchange, ctx.mailbox = exchange, mailbox
        return _standalone(mailbox.pop()())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.mailbox.append(ctx.exchange.adjoint().launch(grad))
        return grad.new_empty(0), None, None
