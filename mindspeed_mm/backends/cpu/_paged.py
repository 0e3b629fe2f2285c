"""Decoding steps on the CPU that read the paged cache in place.

Gathering the keys and values for the dense kernel costs as much as attending to them.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.paged_cache import PagedCache
from mindspeed_mm.backends.paged_plan import PagedPlan

_Attend = Callable[[Tensor, PagedCache, float], Tensor]
# Below this many cached tokens, the gather is cheaper than the sparse path's further operators.
_FEWEST_SPARSE_TOKENS = 1024


def attend_to_pages(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor | None:
    """Attend for a step that adds one token per sequence, or return None to have it gathered."""
    key = ("in place", q.shape, q.dtype, cache.keys.shape, before)
    if key not in plan.prepared:
        plan.prepared[key] = _prepare(q, cache, plan, before)
    attend = plan.prepared[key]
    return None if attend is None else attend(q, cache, scale)


def _prepare(q: Tensor, cache: PagedCache, plan: PagedPlan, before: int | None) -> _Attend | None:
    if not q.is_cpu or max(plan.new_tokens) > 1:
        return None
    seen = [length if before is None else min(length, before + 1) for length in plan.lengths]
    if len(seen) > 1 and (q.dtype != torch.float32 or sum(seen) < _FEWEST_SPARSE_TOKENS):
        return None
    slots = [
        np.sort(plan.slots(sequence, np.arange(length - count, length)))
        for sequence, (length, count) in enumerate(zip(plan.lengths, seen, strict=True))
    ]
    if len(seen) > 1:
        return _sparse(slots, q.shape[1], cache)
    first, last = int(slots[0][0]), int(slots[0][-1])
    return _one_slice(first, seen[0], cache) if last - first + 1 == seen[0] else None


def _one_slice(first: int, count: int, cache: PagedCache) -> _Attend:
    """A lone sequence in consecutive slots. Query heads become rows of their key head."""
    _, _, kv_heads, width = cache.keys.shape
    slot = kv_heads * width
    view = (1, kv_heads, count, width), (0, width, slot, 1), first * slot

    def attend(q: Tensor, cache: PagedCache, scale: float) -> Tensor:
        rows = q.contiguous().view(1, kv_heads, -1, width)
        k, v = cache.keys.as_strided(*view), cache.values.as_strided(*view)
        out, _ = torch._scaled_dot_product_flash_attention_for_cpu(rows, k, v, scale=scale)
        return out.reshape(q.shape)

    return attend


def _sparse(slots: list[np.ndarray], heads: int, cache: PagedCache) -> _Attend:
    """The scores are a sparse matrix: a row per query head, a column per cached key head."""
    blocks, block_size, kv_heads, width = cache.keys.shape
    key_head = np.arange(heads)[:, None] // (heads // kv_heads)
    columns = torch.from_numpy(np.concatenate([(s * kv_heads + key_head).ravel() for s in slots]))
    counts = torch.tensor([len(s) for s in slots], device="cpu").repeat_interleave(heads)
    bounds, row_of = F.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
    shape = (len(counts), blocks * block_size * kv_heads)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        zeros = torch.zeros_like(columns, dtype=torch.float32)
        pattern = torch.sparse_csr_tensor(
            bounds, columns, zeros, shape, device="cpu", check_invariants=False
        )

    def attend(q: Tensor, cache: PagedCache, scale: float) -> Tensor:
        keys, values = cache.keys.view(-1, width), cache.values.view(-1, width)
        scores = torch.sparse.sampled_addmm(pattern, q.reshape(-1, width), keys.T, alpha=scale)
        weights = scores.values()
        peaks = torch.segment_reduce(weights, "max", offsets=bounds, unsafe=True)
        weights = (weights - peaks.index_select(0, row_of)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=bounds, unsafe=True)
        out = F.embedding_bag(
            columns,
            values,
            bounds,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return out.div_(totals[:, None]).view(q.shape)

    return attend
