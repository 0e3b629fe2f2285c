"""The FlashAttention kernel."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import first_order_only
from mindspeed_mm.backends.kernel import (
    Gradients,
    Kernel,
    Options,
    Result,
    is_packed_window,
    packed_bounds,
)
from mindspeed_mm.backends.mask import AttentionMask
from mindspeed_mm.backends.paged_cache import PagedCache
from mindspeed_mm.backends.paged_plan import PagedPlan
from mindspeed_mm.backends.tracing import constant

from ._alignment import aligned, unpadded


class FlashKernel(Kernel):
    """FlashAttention 2, or 3 or 4 once the user has activated it. Takes no mask tensor."""

    name = "cuda_flash"

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        return is_packed_window(mask, sq, sk)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        sq, batch, heads, head_dim = q.shape
        causal, window = _window(mask.before, mask.after)
        out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            *(_to_flash(x, mask) for x in (q, k, v)),
            *_sequences(q, k, mask),
            options.dropout,
            causal,
            False,
            scale=options.scale,
            **window,
        )
        if mask.segments is not None:
            lse = lse.reshape(heads, batch, sq).transpose(0, 1)
        out = _from_flash(first_order_only(out), batch, head_dim)
        return Result(out, lse.permute(2, 0, 1), (rng_state, unused))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        options: Options,
        result: Result,
    ) -> Gradients:
        causal, window = _window(mask.before, mask.after)
        lse = result.lse.permute(1, 2, 0)
        if mask.segments is not None:
            lse = lse.transpose(0, 1).flatten(1)
        state = result.state or (
            q.new_empty(2, dtype=torch.uint64),
            q.new_empty((), dtype=torch.uint64),
        )
        grads = torch.ops.aten._flash_attention_backward(
            *(_to_flash(x, mask) for x in (grad, q, k, v, result.out)),
            lse.contiguous(),
            *_sequences(q, k, mask),
            options.dropout,
            causal,
            *state,
            scale=options.scale,
            **window,
        )
        dq, dk, dv = (_from_flash(x, q.shape[1], q.shape[3]) for x in grads)
        return dq, dk, dv


def _to_flash(x: Tensor, mask: AttentionMask) -> Tensor:
    """Return [B, S, N, D], or [B * S, N, D] for packed sequences."""
    x = x.transpose(0, 1)
    return aligned(x if mask.segments is None else x.flatten(0, 1))


def _from_flash(x: Tensor, batch: int, head_dim: int) -> Tensor:
    if x.dim() == 3:
        x = x.unflatten(0, (batch, -1))
    return unpadded(x, head_dim).transpose(0, 1)


def _offsets(bounds: tuple[int, ...], batch: int, device: torch.device) -> Tensor:
    return torch.tensor(packed_bounds(bounds, batch), dtype=torch.int32, device=device)


def _sequences(q: Tensor, k: Tensor, mask: AttentionMask) -> tuple[Any, ...]:
    """Return the offsets of the query and key sequences, and the longest of each."""
    if mask.segments is None:
        return None, None, q.shape[0], k.shape[0]
    offsets = [constant(_offsets, q, tuple(bounds), q.shape[1]) for bounds in mask.segments]
    longest = [max(b - a for a, b in pairwise(bounds)) for bounds in mask.segments]
    return (*offsets, *longest)


def _window(before: int | None, after: int | None) -> tuple[bool, dict[str, int]]:
    """Return `is_causal`, which is bottom-right here, and the window's keywords."""
    left, right = (-1 if side is None else side for side in (before, after))
    return after == 0, {"window_size_left": left, "window_size_right": right}


def attend_to_cache(
    q: Tensor,
    cache: PagedCache,
    plan: PagedPlan,
    scale: float,
    before: int | None,
    *,
    version: str,
    in_place: bool,
) -> Tensor:
    """Attend with one call for the whole step, through block tables or on a gathered copy."""
    most_new, longest = max(plan.new_tokens), max(plan.lengths)
    if before is not None and before >= longest - 1:
        before = None
    # A sequence's only new token is its last, so it needs no causal edge.
    after = None if most_new == 1 else 0
    key_offsets: Tensor | None = plan.key_offsets
    paging: dict[str, Any] = {}
    if in_place:
        k, v = cache.keys, cache.values
        paging = {"block_table": plan.block_table, "seqused_k": plan.key_counts}
        # With no edge at all, FlashAttention 2 folds grouped heads into a dense batch of queries.
        # Only then may it split the keys: otherwise every sequence writes the first one's rows.
        folds = before is None and after is None and q.shape[1] > k.shape[2]
        if version == "FA3":  # it refuses the offsets that FlashAttention 2 demands
            key_offsets = None
        elif not folds:
            paging["num_splits"] = 1
    else:
        k, v = (aligned(x) for x in cache.read(plan.all_slots))
    causal, window = _window(before, after)
    out = torch.ops.aten._flash_attention_forward(
        aligned(q),
        k,
        v,
        plan.query_offsets,
        key_offsets,
        most_new,
        longest,
        0.0,
        causal,
        False,
        scale=scale,
        **window,
        **paging,
    )[0]
    return unpadded(out, q.shape[2])
