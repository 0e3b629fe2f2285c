"""Ring attention. Each rank keeps its queries, while the keys and values go round the ranks."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.derivatives import final_gradients
from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.mask import may_have_blind_rows, restored, saved_for_backward
from mindspeed_mm.backends.sinks import sink_gradient, with_sinks
from mindspeed_mm.parallel.exchanges import transport
from mindspeed_mm.parallel.exchanges.asynchronous import Collective
from mindspeed_mm.parallel.exchanges.collectives import moving
from mindspeed_mm.parallel.exchanges.exchange import Exchange
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.exchanges.transport import Pending
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span
from mindspeed_mm.parallel.recomputation import Kept

Assignment = Sequence[Sequence[Span]]  # for each rank, the spans of the sequence that it works on

_WORTH_BALANCING = 0.92  # a zigzag costs exchanges, so the most work must fall to this fraction


class Ring:
    """The blocks of one attention call. A group of one rank is a ring of one step."""

    def __init__(
        self,
        group: Group,
        queries: Assignment,
        keys: Assignment,
        mask: AttentionMask,
        scale: float | None,
        layout: str,
    ) -> None:
        self.group, self.queries, self.keys, self.mask = group, queries, keys, mask
        self._options: dict[str, Any] = {"scale": scale, "layout": layout}
        self._held = _sizes(keys).sizes
        self._lengths = _sizes(queries).total, sum(self._held)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kept: Kept | None
    ) -> Tensor:
        return _RingAttention.apply(q, k, v, sinks, self, kept)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        merged: dict[Span, tuple[Tensor, Tensor]] = {}
        for step, keys, values in self._circulate(k, v):
            for rows, columns, mask in self._blocks(step):
                block = rows.of(q, 0), columns.of(keys, 0), columns.of(values, 0)
                result = backends.block_forward(*block, mask, **self._options)
                if rows in merged:
                    blind = may_have_blind_rows(mask, rows.size, columns.size)
                    result = backends.merge_blocks(*merged[rows], *result, b_may_be_blind=blind)
                merged[rows] = result
        outs, lses = [], []
        for _, rows in _with_local(self.queries[self.group.rank]):
            out, lse = merged.get(rows) or _blind_result(rows.of(q, 0))
            outs.append(out.to(q.dtype))
            lses.append(lse)
        return concatenated(outs, 0), concatenated(lses, 0)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a block follow it round the ring, one step behind, to its owner."""
        dq: Tensor | None = None
        arriving: Sequence[Pending] = ()
        for step, keys, values in self._circulate(k, v):
            key_terms, value_terms = [], []
            for rows, columns, mask in self._blocks(step):
                tensors = (grad, q, keys, values, out, lse)
                spans = (rows, rows, columns, columns, rows, rows)
                block: list[Any] = [span.of(x, 0) for span, x in zip(spans, tensors, strict=True)]
                block.append(mask)
                query_term, key_term, value_term = backends.block_backward(*block, **self._options)
                dq = _accumulated(dq, q, [(rows, query_term)])
                key_terms.append((columns, key_term))
                value_terms.append((columns, value_term))
            dk, dv = [wait() for wait in arriving] or (None, None)
            totals = _accumulated(dk, keys, key_terms), _accumulated(dv, values, value_terms)
            # The sums are sent in float32, except in the last step, which returns them.
            last = step == self.group.size - 1
            arriving = [self._pass_on(step, x.to(k.dtype) if last else _wide(x)) for x in totals]
        dq = _accumulated(dq, q, []).to(q.dtype)
        return dq, arriving[0](), arriving[1]()

    def _blocks(self, step: int) -> Iterator[tuple[Span, Span, AttentionMask]]:
        """Yield the local rows and columns of each block that this rank computes at a step."""
        for rows, local_rows in _with_local(self.queries[self.group.rank]):
            for columns, local_columns in _with_local(self.keys[self.group.rank - step]):
                mask = self.mask.block(range(*rows), range(*columns), *self._lengths)
                if mask is not None:
                    yield local_rows, local_columns, mask

    def _pass_on(self, step: int, x: Tensor) -> Pending:
        """Hand on what belongs to the keys of a step, and take the same of the next step."""
        rank = self.group.rank
        return Shift(self.group, self._held[(rank - step - 1) % self.group.size]).start(x)

    def _circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each step's keys and values, while those of the next step are in flight."""
        for step in range(self.group.size - 1):
            arriving = [self._pass_on(step, x) for x in (k, v)]
            yield step, k, v
            k, v = (wait() for wait in arriving)
        yield self.group.size - 1, k, v


@dataclass(frozen=True)
class Shift(Collective):
    """Send a tensor to the next rank, and receive `length` tokens from the one before.

    Unlike an `Exchange`, it costs the host the same on a ring of any size.
    """

    group: Group
    length: int
    name: str = "ring"

    def _launch(self, x: Tensor) -> Pending:
        group, shape = self.group, (self.length, *x.shape[1:])
        after, before = ((group.rank + step) % group.size for step in (1, -1))
        x = x.contiguous()
        if transport.has_point_to_point(group, x):
            received = x.new_empty(shape)
            return transport.send_and_receive({after: x}, {before: received}, received, group)
        outgoing, incoming = [0] * group.size, [0] * group.size
        outgoing[after], incoming[before] = x.numel(), math.prod(shape)
        wait = transport.all_to_all(x.view(-1), outgoing, incoming, group)
        return lambda: wait().view(shape)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        ring: Ring,
        kept: Kept | None,
    ) -> Tensor:
        result = [] if kept is None else kept
        if not result:
            out, lse = ring.forward(q, k, v)
            result.extend((out, lse) if sinks is None else with_sinks(out, lse, sinks))
        out, lse = (x.detach() for x in result)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse, saved_for_backward(ring.mask))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, mask_tensor = ctx.saved_tensors
        ring = copy.copy(ctx.ring)
        ring.mask = restored(ring.mask, mask_tensor)
        if ring.mask.blocks is not None:
            ring.mask.blocks.captures.check_unchanged()
        with torch.no_grad():
            grads = ring.backward(grad, q, k, v, out, lse)
            grad_sinks = None if sinks is None else sink_gradient(grad, out, lse, sinks)
        return (*final_gradients((*grads, grad_sinks), (grad, q, k, v, sinks)), None, None)


def ring_attention(
    group: Group,
    queries: Partition,
    keys: Partition,
    qkv: Sequence[Tensor],
    mask: AttentionMask,
    *,
    scale: float | None,
    layout: str,
    sinks: Tensor | None = None,
    kept: Kept | None = None,
) -> Tensor:
    """Attend across `group`, whose ranks hold contiguous chunks, before and after.

    Where that evens out the work, as under a causal mask, the tokens are redistributed in between
    so that each rank has an early span and a late one.
    """
    held, zigzag = _as_held(queries), _zigzag(queries)
    if _busiest(zigzag, mask, keys.total) >= _WORTH_BALANCING * _busiest(held, mask, keys.total):
        q, k, v = qkv
        return Ring(group, held, _as_held(keys), mask, scale, layout).attend(q, k, v, sinks, kept)
    ring = Ring(group, zigzag, _zigzag(keys), mask, scale, layout)
    for_query, for_key = _to_zigzag(group, queries), _to_zigzag(group, keys)
    arriving = [
        [half.start(x) for half in halves]
        for x, halves in zip(qkv, (for_query, for_key, for_key), strict=True)
    ]
    q, k, v = (torch.cat([wait() for wait in halves]) for halves in arriving)
    halves = ring.attend(q, k, v, sinks, kept).split([span.size for span in zigzag[group.rank]])
    early, late = (e.adjoint().start(half) for e, half in zip(for_query, halves, strict=True))
    return early() + late()


def _as_held(partition: Partition) -> Assignment:
    return [[span] for span in partition.spans]


def _zigzag(partition: Partition) -> Assignment:
    spans = Partition.balanced(partition.total, 2 * len(partition)).spans
    return [[spans[rank], spans[-1 - rank]] for rank in range(len(partition))]


def _to_zigzag(group: Group, partition: Partition) -> list[Exchange]:
    return [
        moving(0, group, partition.spans, half) for half in zip(*_zigzag(partition), strict=True)
    ]


def _busiest(queries: Assignment, mask: AttentionMask, sk: int) -> int:
    """Count the scores of the rank that has the most."""
    sq = _sizes(queries).total

    def scores(rows: Span) -> int:
        block = mask.block(range(*rows), range(sk), sq, sk)
        return 0 if block is None else block.visible(rows.size, sk)

    return max(sum(scores(rows) for rows in spans) for spans in queries)


def _sizes(assignment: Assignment) -> Partition:
    return Partition(tuple(sum(span.size for span in spans) for spans in assignment))


def _with_local(spans: Sequence[Span]) -> Iterator[tuple[Span, Span]]:
    return zip(spans, Partition(tuple(span.size for span in spans)).spans, strict=True)


def _wide(x: Tensor) -> Tensor:
    return x.to(at_least_float32(x.dtype))


def _blind_result(q: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result and the log-sum-exp of queries that see no key."""
    wide = at_least_float32(q.dtype)
    return torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf, dtype=wide)


def _accumulated(total: Tensor | None, like: Tensor, terms: list[tuple[Span, Tensor]]) -> Tensor:
    """Add terms to rows of a sum, in at least float32. A lone term is its own sum."""
    if total is None and terms and terms[0][0].size == len(like):
        (_, total), *terms = terms
    elif total is None:
        total = like.new_zeros(like.shape, dtype=at_least_float32(like.dtype))
    for rows, term in terms:
        total = _wide(total)
        rows.of(total, 0).add_(term)
    return total
