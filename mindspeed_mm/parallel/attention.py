"""Attention over a sequence that is cut over the CP ranks: Ulysses within, a ring across."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask

from .exchange import Exchange, Pieces
from .heads import Heads
from .partition import Partition
from .topology import Groups


@dataclass(frozen=True)
class Kernel:
    """What the fused kernel is told besides its tensors."""

    scale: float | None = None
    dropout: float = 0.0
    layout: str = "sbh"


@dataclass(frozen=True)
class AttentionPlan:
    """One attention call as this rank sees it.

    Attributes:
        heads: the heads of this TP rank.
        queries: the CP ranks' chunks of the query; a single run if each rank has all of it.
        keys: the same for keys and values.
        mask: over the whole sequence and all heads.
    """

    groups: Groups
    heads: Heads
    queries: Partition
    keys: Partition
    mask: AttentionMask
    kernel: Kernel


def attend(plan: AttentionPlan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention for this rank's chunk of the queries. All are [s/cp, b, h/tp, e]."""
    if len(plan.keys) == 1:
        return _attend_locally(plan, plan.heads, q, k, v)
    group = plan.groups.ulysses
    shares = plan.heads.dealt(group.size)
    heads = Partition(tuple(share.query.size for share in shares))
    key_value = tuple(share.key_value.within(plan.heads.key_value) for share in shares)
    for_query = Exchange("ulysses", group, Pieces.tiles(2, heads), Pieces.tiles(0, plan.queries))
    cut = Pieces(2, plan.heads.key_value.size, key_value)
    for_key = Exchange("ulysses", group, cut, Pieces.tiles(0, plan.keys))
    out = _attend_locally(plan, shares[group.rank], for_query(q), for_key(k), for_key(v))
    return for_query.adjoint()(out)


def _attend_locally(plan: AttentionPlan, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mask: AttentionMask | None = plan.mask.heads(range(*heads.query))
    if len(plan.keys) == 1 and len(plan.queries) > 1:
        rows = plan.queries.span(plan.groups.cp.rank)
        mask = plan.mask.heads(range(*heads.query)).block(
            range(*rows), range(plan.keys.total), plan.queries.total, plan.keys.total
        )
        if mask is None:
            k, v = k[:0], v[:0]
    kernel = plan.kernel
    return backends.attention(
        q,
        heads.for_kernel(k),
        heads.for_kernel(v),
        mask,
        scale=kernel.scale,
        dropout=kernel.dropout,
        layout=kernel.layout,
        dropout_stream=plan.groups.stage.rank,
    )
