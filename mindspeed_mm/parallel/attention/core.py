"""Attention over a sequence that is sharded over the CP ranks.

Ulysses works within a group of consecutive ranks, and a ring works across those groups.

This file says what is sent and computed for a slice of the heads. `route` says when.

Internal.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.derivatives import may_fuse
from mindspeed_mm.backends.mask import Box, crop, has_band, tensors_of
from mindspeed_mm.backends.reads import note_read
from mindspeed_mm.parallel.context import ParallelContext
from mindspeed_mm.parallel.exchanges.collectives import all_gather
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.partition import Partition, Span
from mindspeed_mm.parallel.recomputation import Kept, kept_results

from ._ring import Ring, ring_attention
from .heads import Heads
from .ulysses import UlyssesCore

QKV = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class KernelOptions:
    """What the fused kernel is told besides its tensors."""

    scale: float | None = None
    dropout: float = 0.0
    layout: str = "sbh"
    sinks: Tensor | None = None  # [h/tp]


class SoftmaxCore(UlyssesCore):
    """One call of fused attention, as this rank sees it. Tensors are [s, b, h, e].

    Args:
        heads: the heads of this TP rank.
        queries: the CP ranks' chunks of the query; a single slice if it is replicated.
        keys: the same for keys and values.
        mask: over the full sequence and all heads.
    """

    def __init__(
        self,
        parallel: ParallelContext,
        heads: Heads,
        queries: Partition,
        keys: Partition,
        mask: AttentionMask,
        options: KernelOptions,
    ) -> None:
        self.keys_are_replicated = len(keys) == 1
        ulysses = ALONE if self.keys_are_replicated else parallel.groups.ulysses
        super().__init__(parallel, heads, queries, keys, ulysses)
        self.mask, self.options = mask, options
        self._kept_results = kept_results()

    def in_groups(self, like: Tensor, per_token: int, key_value_heads: int) -> SoftmaxCore:
        """Do `divide_heads`, and return this core."""
        # Each kernel call with dropout draws a seed, and all ranks must draw equally often.
        if not self.options.dropout:
            self.divide_heads(like, per_token, key_value_heads)
        return self

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        note_read(*tensors_of(self.mask))
        if self.keys_are_replicated:
            return self._attend_locally(heads, self._chunk, q, k, v)
        share = self.share_of(heads)
        if self.parallel.groups.ring.size == 1:
            return self._attend_locally(share, Span(0, self.queries.total), q, k, v)
        return self._attend_round_the_ring(share, q, k, v)

    def can_attend_rows(self, rows: Sequence[Span]) -> bool:
        alone = self.keys_are_replicated and not self.options.dropout
        return alone and (len(rows) == 1 or _same_for_all_rows(self.mask))

    def attend_rows(self, rows: Sequence[Span], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Several spans come only under a mask that does not ask which rows they are.
        first = rows[0].shifted(self._chunk.start)
        return self._attend_locally(self.heads, first, q, k, v, tuple(rows))

    @property
    def _chunk(self) -> Span:
        return self.queries.span(self.parallel.cp_rank % len(self.queries))

    def _attend_locally(
        self, heads: Heads, rows: Span, q: Tensor, k: Tensor, v: Tensor, step: Hashable = None
    ) -> Tensor:
        """Attend for some queries to all keys. Nothing is sent."""
        mask, options = self._mask_of(heads, rows), self.options
        if mask is None:  # no row sees a key; the result is zeros that stay in the graph
            tensor = self.mask.heads(range(*heads.query)).tensor
            mask = AttentionMask(None if tensor is None else tensor[:, :, :1, :0])
            k, v = k[:0], v[:0]
        k, v = heads.for_kernel(k), heads.for_kernel(v)
        if self._kept_results is not None and self._has_block_form:
            full = [[Span(0, len(q))]], [[Span(0, len(k))]]
            blocks = Ring(ALONE, *full, mask, options.scale, options.layout)
            q, k, v = backends.autocast_inputs(q, k, v)
            return blocks.attend(q, k, v, self._sinks_of(heads), self._kept(heads, step))
        return backends.attention(
            q,
            k,
            v,
            mask,
            scale=options.scale,
            dropout=options.dropout,
            layout=options.layout,
            dropout_stream=self.parallel.groups.stage.rank,
            sinks=self._sinks_of(heads),
        )

    def _attend_round_the_ring(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ring = self.parallel.groups.ring
        queries, keys = (
            partition.merged(self.ulysses.size) for partition in (self.queries, self.keys)
        )
        if not self._has_block_form:
            k, v = (all_gather(x, 0, ring, keys) for x in (k, v))
            return self._attend_locally(heads, queries.span(ring.rank), q, k, v)
        return ring_attention(
            ring,
            queries,
            keys,
            backends.autocast_inputs(q, heads.for_kernel(k), heads.for_kernel(v)),
            self.mask.heads(range(*heads.query)),
            scale=self.options.scale,
            layout=self.options.layout,
            sinks=self._sinks_of(heads),
            kept=self._kept(heads),
        )

    @property
    def _has_block_form(self) -> bool:
        """Whether kernels that return the log-sum-exp can do the job."""
        tensor = self.mask.tensor
        trains_mask = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        needs_autograd = trains_mask or torch.compiler.is_compiling() or not may_fuse()
        return not (self.options.dropout or needs_autograd)

    def _sinks_of(self, heads: Heads) -> Tensor | None:
        sinks = self.options.sinks
        return None if sinks is None else heads.query.shifted(-self.heads.query.start).of(sinks, 0)

    def _kept(self, heads: Heads, step: Hashable = None) -> Kept | None:
        return None if self._kept_results is None else self._kept_results[heads.query, step]

    def _mask_of(self, heads: Heads, rows: Span) -> AttentionMask | None:
        mask, sq, sk = self.mask.heads(range(*heads.query)), self.queries.total, self.keys.total
        if _same_for_all_rows(mask) or rows.size == sq:
            return mask
        return crop(mask, Box(*rows, 0, sk), sq, sk)


def _same_for_all_rows(mask: AttentionMask) -> bool:
    by_key_only = mask.tensor is None or mask.tensor.shape[2] == 1
    return by_key_only and not has_band(mask) and mask.segments is None and mask.blocks is None
