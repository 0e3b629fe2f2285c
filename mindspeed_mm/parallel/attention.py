"""Attention over a sequence that is cut over the CP ranks: Ulysses within, a ring across.

This file says what is sent and computed for a run of heads. `schedule` says when.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.mask import Box, crop, has_band

from .collectives import all_gather
from .context import ParallelContext
from .exchange import Exchange, Pending, Pieces
from .heads import Heads
from .partition import Partition, Span
from .recompute import Kept, Shelf
from .ring import Ring, ring_attention
from .topology import ALONE

QKV = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Kernel:
    """What the fused kernel is told besides its tensors."""

    scale: float | None = None
    dropout: float = 0.0
    layout: str = "sbh"


@dataclass(frozen=True)
class AttentionPlan:
    """One attention call as this rank sees it. Tensors are [s, b, h, e].

    Attributes:
        heads: the heads of this TP rank.
        queries: the CP ranks' chunks of the query; a single run if each rank has all of it.
        keys: the same for keys and values.
        mask: over the whole sequence and all heads.
        shelf: where results are kept for recomputation, if they are.
    """

    parallel: ParallelContext
    heads: Heads
    queries: Partition
    keys: Partition
    mask: AttentionMask
    kernel: Kernel
    shelf: Shelf | None = field(default=None, compare=False)

    @property
    def keys_are_whole(self) -> bool:
        return len(self.keys) == 1

    @property
    def ulysses_size(self) -> int:
        return 1 if self.keys_are_whole else self.parallel.groups.ulysses.size

    @property
    def chunk(self) -> Span:
        """This CP rank's queries."""
        return self.queries.span(self.parallel.cp_rank % len(self.queries))

    def send(self, heads: Heads, qkv: Iterable[Tensor]) -> list[Pending]:
        """Start trading this rank's chunk of all `heads` for longer chunks of some of them."""
        for_query, for_key = self._ulysses(heads)
        exchanges = for_query, for_key, for_key
        return [exchange.start(x) for exchange, x in zip(exchanges, qkv, strict=True)]

    def attend_and_send_back(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Pending:
        """Attend to what `send` brought, and start the trade back."""
        groups = self.parallel.groups
        share = heads.dealt(self.ulysses_size)[groups.ulysses.rank % self.ulysses_size]
        if self.keys_are_whole:
            out = self.attend_rows(share, self.chunk, q, k, v)
        elif groups.ring.size == 1:
            out = self.attend_rows(share, Span(0, self.queries.total), q, k, v)
        else:
            out = self._attend_round_the_ring(share, q, k, v)
        return self._ulysses(heads)[0].adjoint().start(out)

    def attend_rows(self, heads: Heads, rows: Span, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend for some queries to all keys. Nothing is sent."""
        mask, kernel = self._mask_of(heads, rows), self.kernel
        if mask is None:  # no row sees a key; the result is zeros that stay in the graph
            tensor = self.mask.heads(range(*heads.query)).tensor
            mask = AttentionMask(None if tensor is None else tensor[:, :, :1, :0])
            k, v = k[:0], v[:0]
        k, v = heads.for_kernel(k), heads.for_kernel(v)
        if self.shelf is not None and self._has_block_form:
            whole = [[Span(0, len(q))]], [[Span(0, len(k))]]
            blocks = Ring(ALONE, *whole, mask, kernel.scale, kernel.layout)
            q, k, v = backends.autocast_inputs(q, k, v)
            return blocks.attend(q, k, v, self._kept(heads, rows))
        return backends.attention(
            q,
            k,
            v,
            mask,
            scale=kernel.scale,
            dropout=kernel.dropout,
            layout=kernel.layout,
            dropout_stream=self.parallel.groups.stage.rank,
        )

    def _attend_round_the_ring(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ring = self.parallel.groups.ring
        queries, keys = (cut.merged(self.ulysses_size) for cut in (self.queries, self.keys))
        rows = queries.span(ring.rank)
        if not self._has_block_form:
            k, v = (all_gather(x, 0, ring, keys) for x in (k, v))
            return self.attend_rows(heads, rows, q, k, v)
        return ring_attention(
            ring,
            queries,
            keys,
            backends.autocast_inputs(q, heads.for_kernel(k), heads.for_kernel(v)),
            self.mask.heads(range(*heads.query)),
            scale=self.kernel.scale,
            layout=self.kernel.layout,
            kept=self._kept(heads, rows),
        )

    @property
    def _has_block_form(self) -> bool:
        """Whether kernels that return the log-sum-exp can do the job."""
        tensor = self.mask.tensor
        trains_mask = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        return not (self.kernel.dropout or trains_mask or torch.compiler.is_compiling())

    def _kept(self, heads: Heads, rows: Span) -> Kept | None:
        return None if self.shelf is None else self.shelf[heads.query, rows]

    def _mask_of(self, heads: Heads, rows: Span) -> AttentionMask | None:
        mask, sq, sk = self.mask.heads(range(*heads.query)), self.queries.total, self.keys.total
        by_key_only = mask.tensor is None or mask.tensor.shape[2] == 1
        if (by_key_only and not has_band(mask) and mask.segments is None) or rows.size == sq:
            return mask
        return crop(mask, Box(*rows, 0, sk), sq, sk)

    def _ulysses(self, heads: Heads) -> tuple[Exchange, Exchange]:
        """Return the all-to-alls for queries and for keys. Each rank gets the KV heads it reads."""
        groups, size = self.parallel.groups, self.ulysses_size
        group, index = (groups.ulysses, groups.ring.rank) if size > 1 else (ALONE, 0)
        shares = heads.dealt(size)
        query_heads = Pieces.tiles(2, Partition(tuple(share.query.size for share in shares)))
        spans = tuple(share.key_value.within(heads.key_value) for share in shares)
        key_heads = Pieces(2, heads.key_value.size, spans)
        if sum(span.size for span in spans) == key_heads.length:  # no KV head goes to two ranks
            key_heads = Pieces.tiles(2, Partition(tuple(span.size for span in spans)))
        queries, keys = (Pieces.tiles(0, c.section(index, size)) for c in (self.queries, self.keys))
        return (
            Exchange("ulysses", group, query_heads, queries),
            Exchange("ulysses", group, key_heads, keys),
        )
