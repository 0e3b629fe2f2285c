"""Ring attention: queries stay, blocks of keys and values go round, and partial results merge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask

from .collectives import moving, shifting
from .exchange import Exchange, Pending
from .group import Group
from .partition import Partition, Span
from .recompute import Kept

Hands = Sequence[Sequence[Span]]  # for each rank, the spans of the sequence that it works on

_WORTH_DEALING = 0.92  # dealing costs exchanges, so it must spare the busiest rank this much


@dataclass(frozen=True)
class Ring:
    """The blocks of one attention call. A group of one rank is a ring of one step."""

    group: Group
    queries: Hands
    keys: Hands
    mask: AttentionMask
    scale: float | None
    layout: str

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kept: Kept | None = None) -> Tensor:
        return _RingAttention.apply(q, k, v, self, kept)

    def blocks(self, step: int) -> Iterator[tuple[Span, Span, AttentionMask]]:
        """Yield the local rows and columns of each block that this rank computes at a step."""
        sq, sk = _sizes(self.queries).total, _sizes(self.keys).total
        for rows, local_rows in _with_local(self.queries[self.group.rank]):
            for columns, local_columns in _with_local(self.keys[self.group.rank - step]):
                mask = self.mask.block(range(*rows), range(*columns), sq, sk)
                if mask is not None:
                    yield local_rows, local_columns, mask

    def passing(self, step: int) -> Exchange:
        """Return the exchange that hands on what belongs to the keys of a step."""
        sizes = _sizes(self.keys).sizes
        held = [sizes[rank - step] for rank in range(self.group.size)]
        return shifting(0, self.group, 1, held[self.group.rank], held[self.group.rank - 1], "ring")

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each step's keys and values, while those of the next step travel."""
        for step in range(self.group.size - 1):
            arriving = [self.passing(step).launch(x) for x in (k, v)]
            yield step, k, v
            k, v = (wait() for wait in arriving)
        yield self.group.size - 1, k, v

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = _wide_zeros(q)
        lse = out.new_full(q.shape[:3], -torch.inf)
        for step, keys, values in self.circulate(k, v):
            for rows, columns, mask in self.blocks(step):
                block = rows.of(q, 0), columns.of(keys, 0), columns.of(values, 0)
                result = backends.block_forward(*block, mask, scale=self.scale, layout=self.layout)
                so_far = rows.of(out, 0), rows.of(lse, 0)
                for old, new in zip(so_far, backends.merge_blocks(*so_far, *result), strict=True):
                    old.copy_(new)
        return out.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a block follow it round the ring, one step behind, and end at home."""
        dq = _wide_zeros(q)
        arriving: list[Pending] = []
        for step, keys, values in self.circulate(k, v):
            dk, dv = _wide_zeros(keys), _wide_zeros(values)
            for rows, columns, mask in self.blocks(step):
                tensors = (grad, q, keys, values, out, lse)
                spans = (rows, rows, columns, columns, rows, rows)
                block: list[Any] = [span.of(x, 0) for span, x in zip(spans, tensors, strict=True)]
                block.append(mask)
                terms = backends.block_backward(*block, scale=self.scale, layout=self.layout)
                totals = rows.of(dq, 0), columns.of(dk, 0), columns.of(dv, 0)
                for total, term in zip(totals, terms, strict=True):
                    total.add_(term)
            for total, wait in zip((dk, dv), arriving, strict=False):
                total.add_(wait())
            arriving = [self.passing(step).launch(total) for total in (dk, dv)]
        dk, dv = (wait().to(k.dtype) for wait in arriving)
        return dq.to(q.dtype), dk, dv


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, kept: Kept | None) -> Tensor:
        result = [] if kept is None else kept
        if not result:
            result.extend(ring.forward(q, k, v))
        out, lse = (x.detach() for x in result)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*ctx.ring.backward(grad, *ctx.saved_tensors), None, None)


def ring_attention(
    group: Group,
    queries: Partition,
    keys: Partition,
    qkv: Sequence[Tensor],
    mask: AttentionMask,
    *,
    scale: float | None,
    layout: str,
    kept: Kept | None = None,
) -> Tensor:
    """Attend across `group`, whose ranks hold contiguous chunks, before and after.

    Where that evens out the work, as under a causal mask, the tokens are dealt out in between so
    that each rank has an early span and a late one.
    """
    held, dealt = _as_held(queries), _zigzag(queries)
    if _busiest(dealt, mask, keys.total) >= _WORTH_DEALING * _busiest(held, mask, keys.total):
        q, k, v = qkv
        return Ring(group, held, _as_held(keys), mask, scale, layout).attend(q, k, v, kept)
    ring = Ring(group, dealt, _zigzag(keys), mask, scale, layout)
    for_query, for_key = _dealing(group, queries), _dealing(group, keys)
    arriving = [
        [half.start(x) for half in halves]
        for x, halves in zip(qkv, (for_query, for_key, for_key), strict=True)
    ]
    q, k, v = (torch.cat([wait() for wait in halves]) for halves in arriving)
    halves = ring.attend(q, k, v, kept).split([span.size for span in dealt[group.rank]])
    early, late = (e.adjoint().start(half) for e, half in zip(for_query, halves, strict=True))
    return early() + late()


def _as_held(partition: Partition) -> Hands:
    return [[span] for span in partition.spans]


def _zigzag(partition: Partition) -> Hands:
    spans = Partition.balanced(partition.total, 2 * len(partition)).spans
    return [[spans[rank], spans[-1 - rank]] for rank in range(len(partition))]


def _dealing(group: Group, partition: Partition) -> list[Exchange]:
    return [
        moving(0, group, partition.spans, half) for half in zip(*_zigzag(partition), strict=True)
    ]


def _busiest(queries: Hands, mask: AttentionMask, sk: int) -> int:
    """Count the scores of the rank that has the most."""
    sq = _sizes(queries).total

    def scores(rows: Span) -> int:
        block = mask.block(range(*rows), range(sk), sq, sk)
        return 0 if block is None else block.visible(rows.size, sk)

    return max(sum(scores(rows) for rows in hand) for hand in queries)


def _sizes(hands: Hands) -> Partition:
    return Partition(tuple(sum(span.size for span in hand) for hand in hands))


def _with_local(hand: Sequence[Span]) -> Iterator[tuple[Span, Span]]:
    return zip(hand, Partition(tuple(span.size for span in hand)).spans, strict=True)


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
