"""The copies of tokens in the order of their experts, with the sum that undoes them.

Both directions only read by index, also in backward. Adding by index would take atomic operations
on a GPU, which round differently from run to run. Nothing here waits for the device.

Internal.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .derivatives import Derivatives, is_transformed


def count_keys(keys: Tensor, limit: int) -> Tensor:
    """Return `[limit]` in int32: how often each key occurs. The key `limit` is not counted."""
    flat = keys.flatten()
    ones = torch.ones_like(flat, dtype=torch.int32)
    return ones.new_zeros(limit + 1).scatter_add(0, flat, ones)[:limit]


class RowCopies(NamedTuple):
    """A copy of row i for each of the keys `keys[i]`, in the order of the keys and then the rows.

    Attributes:
        picks: for each copy, the index of its key in `keys.flatten()`.
        sources: for each copy, its row.
        by_source: the copies, in the order of their rows.
        starts: for each row, where its copies start in `by_source`.
    """

    picks: Tensor
    sources: Tensor
    by_source: Tensor
    starts: Tensor

    @classmethod
    def for_all(cls, keys: Tensor) -> RowCopies:
        """Plan a copy for each of the keys, `[rows, k]`."""
        picks, (rows, k) = _sorted_picks(keys), keys.shape
        starts = torch.arange(rows, device=keys.device) * k
        return cls(picks, picks // k, _inverse(picks), starts)

    @classmethod
    def for_keys_below(cls, keys: Tensor, limit: int, count: int) -> RowCopies:
        """Plan a copy for each key under `limit`. The caller knows that there are `count`."""
        picks, kept = _sorted_picks(keys)[:count], keys < limit
        before = (kept.flatten().cumsum(0) - kept.flatten().long()).view_as(keys)
        by_source = _inverse(before.flatten().index_select(0, picks))
        return cls(picks, picks // keys.shape[1], by_source, before[:, 0].contiguous())

    def spread(self, rows: Tensor) -> Tensor:
        """Map `[rows, d]` to `[copies, d]`."""
        if is_transformed():
            return rows.index_select(0, self.sources)
        return _SpreadOrCollect.apply(rows, True, self.sources, self.by_source, self.starts)

    def collect(self, copies: Tensor) -> Tensor:
        """Map `[copies, d]` to `[rows, d]`, by summing each row's copies."""
        if is_transformed():
            zeros = copies.new_zeros(len(self.starts), copies.shape[1])
            return zeros.index_add(0, self.sources, copies)
        return _SpreadOrCollect.apply(copies, False, self.sources, self.by_source, self.starts)

    def pick(self, values: Tensor) -> Tensor:
        """Map a value for each key, `[rows, k]`, to `[copies]`."""
        return values.flatten().index_select(0, self.picks)


def _sorted_picks(keys: Tensor) -> Tensor:
    # An NPU sorts integers on its slow scalar cores. float32 is exact up to 16 million.
    return keys.flatten().float().argsort(stable=True)


def _inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(places).scatter(0, permutation, places)


class _SpreadOrCollect(torch.autograd.Function):
    """Each of the two is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spreads: bool, *indices: Tensor) -> Tensor:
        ctx.save_for_backward(*indices)
        ctx.spreads = spreads
        return _move(x, spreads, *indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Derivatives:
        move = _SpreadOrCollect.apply if torch.is_grad_enabled() else _move
        return move(grad, not ctx.spreads, *ctx.saved_tensors), None, None, None, None


def _move(x: Tensor, spreads: bool, sources: Tensor, by_source: Tensor, starts: Tensor) -> Tensor:
    if spreads:
        return x.index_select(0, sources)
    if len(sources) == 0:
        return x.new_zeros(len(starts), x.shape[1])
    # It reads and sums in one pass. Given a tensor that needs a gradient, it prepares one too.
    return F.embedding_bag(by_source, x.detach().contiguous(), starts, mode="sum")
