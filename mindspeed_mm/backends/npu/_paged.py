"""Decoding steps on Ascend's paged inference operator."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import (
    HALF_DTYPES,
)
from mindspeed_mm.backends.paged_cache import PagedCache
from mindspeed_mm.backends.paged_plan import PagedPlan

from ._fusion import MAX_HEADS, band_arguments

PAGE_SIZE = 128
_MAX_PAGED_SEQUENCES = 4096
_MAX_DECODED_KEYS = 262_144


def attend_to_pages(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor | None:
    """Attend with the paged inference operator, or return None outside its limits."""
    _, heads, head_dim = q.shape
    kv_heads = cache.keys.shape[2]
    if (
        q.dtype not in HALF_DTYPES
        or cache.block_size not in (128, 256, 384, 512)
        or head_dim not in (64, 128)
        or heads > min(64 * kv_heads, MAX_HEADS)
    ):
        return None
    key = "npu calls", cache.num_blocks
    if key not in plan.prepared:
        plan.prepared[key] = _paged_calls(plan, cache.num_blocks)
    if (calls := plan.prepared[key]) is None:
        return None
    outs = [
        torch.ops.npu.npu_fused_infer_attention_score(
            q[tokens].contiguous(),
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="TND",
            block_size=cache.block_size,
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=scale,
            **sequences,
            **band_arguments(q, before, 0, "tokens"),
        )[0]
        for tokens, sequences in calls
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _paged_calls(plan: PagedPlan, num_blocks: int) -> list[tuple[slice, dict[str, Any]]] | None:
    """Return the tokens of each call and the keywords for its sequences, if all fit into calls.

    The operator counts a block once for each sequence that reads it, and wants a cache of at
    least that many. Sequences that share a prefix can exceed it.
    """
    starts, blocks = [0], 0
    for index, (new, length) in enumerate(zip(plan.new_tokens, plan.lengths, strict=True)):
        needed = -(-length // plan.block_size)
        if needed > num_blocks or (new == 1 and length > _MAX_DECODED_KEYS):
            return None
        if blocks + needed > num_blocks or index - starts[-1] == _MAX_PAGED_SEQUENCES:
            starts.append(index)
            blocks = 0
        blocks += needed
    calls = []
    for start, stop in pairwise([*starts, len(plan.lengths)]):
        first, *ends = plan.query_bounds[start : stop + 1]
        sequences = {
            "actual_seq_lengths": [end - first for end in ends],  # cumulative, unlike the next
            "actual_seq_lengths_kv": plan.lengths[start:stop],
            "block_table": plan.block_table[start:stop],
        }
        calls.append((slice(first, ends[-1]), sequences))
    return calls
