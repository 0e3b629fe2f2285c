"""Attention for generation: packed new tokens against a paged KV cache."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import cpu, cuda
from ._attend import attention
from ._dispatch import choose_kernel
from ._fallback import warn_once
from .devices import Device, type_of
from .kernel import Case, Kernel, Options, additive
from .mask import AttentionMask
from .paged_cache import PagedCache
from .paged_plan import PagedPlan
from .profiling import profiler_range
from .registry import BACKENDS
from .transfer import to_device

# Sequences that add at most this many tokens are batched, under a mask that is built once a step.
_FEW_TOKENS = 32
# The keys and values gathered for one such batch should still be in the CPU's cache when read.
_CPU_BATCH_BYTES = 2**20
_DEVICE_BATCH_BYTES = 2**28


def preferred_block_size(device: Device) -> int:
    """Return the tokens per block at which the device's kernel reads a `PagedCache` in place.

    That is 16 on a CPU, 256 on a GPU and 128 on an NPU.
    """
    return BACKENDS.get(type_of(device), cpu).PAGE_SIZE


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: PagedCache,
    plan: PagedPlan,
    *,
    scale: float | None = None,
    before: int | None = None,
) -> Tensor:
    """Store a step's new keys and values in the cache, and attend causally within each sequence.

    The result is `[t, h, e]` in the dtype of the cache, where `t` counts the new tokens of all
    sequences. The inputs are cast to that dtype. There is no gradient.

    Args:
        q: `[t, h, e]`, the new tokens in the order of the plan's sequences.
        k: `[t, hk, e]`, where `hk` divides `h`.
        v: Shaped like `k`.
        cache: This layer's cache, which is written in place.
        plan: The plan of this step, which all layers share.
        scale: The factor of the scores. The default is `1 / sqrt(e)`.
        before: The number of earlier tokens that a token sees, for a sliding window. With None, it
            sees all.
    """
    _check(q, k, v, cache, plan, before)
    dtype = cache.keys.dtype
    if not q.dtype == k.dtype == v.dtype == dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.requires_grad or k.requires_grad or v.requires_grad:
        q, k, v = q.detach(), k.detach(), v.detach()
    if q.numel() == 0:
        return torch.zeros_like(q)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    backend = BACKENDS.get("cpu" if q.is_cpu else q.device.type, cpu)
    decodes = plan.lengths != plan.new_tokens
    if backend is cuda and decodes and (reason := cuda.why_gathered(cache)):
        warn_once(f"Every step of generation copies the KV cache, because {reason}.", stacklevel=2)
    with profiler_range("paged_attention"):
        cache.write(plan.new_slots, k, v)
        out = backend.attend_to_pages(q, cache, plan, scale, before)
        return _attend_gathered(q, cache, plan, scale, before) if out is None else out


def _check(
    q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, plan: PagedPlan, before: int | None
) -> None:
    tokens, (_, _, kv_heads, head_dim) = plan.query_bounds[-1], cache.keys.shape
    heads = q.shape[1] if q.dim() == 3 else -1
    if (
        q.shape != (tokens, heads, head_dim)
        or not k.shape == v.shape == (tokens, kv_heads, head_dim)
        or (heads % kv_heads if kv_heads else heads)
    ):
        raise ValueError(
            f"This plan and cache take k and v as [{tokens}, {kv_heads}, {head_dim}], and q with a "
            f"multiple of those heads, but q, k and v are {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}."
        )
    if plan.block_size != cache.block_size or plan.blocks_needed > cache.num_blocks:
        raise ValueError(
            f"The plan needs a cache of {plan.blocks_needed} blocks of {plan.block_size} tokens, "
            f"but this one has {cache.num_blocks} blocks of {cache.block_size}."
        )
    if before is not None and before < 0:
        raise ValueError(f"before={before} hides a token from itself. Pass 0 or more, or None.")


class _Batch(NamedTuple):
    """Sequences that add equally many tokens, and go through one call of a dense kernel."""

    tokens: Tensor | slice  # rows of q, sequence by sequence
    slots: Tensor | slice  # equally many of the cache for each sequence
    size: int
    mask: AttentionMask
    kernel: Kernel | None  # None for a single long chunk, whose mask is symbolic


def _attend_gathered(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor:
    """Attend with the dense kernels, on views of the cache or on copies from it."""
    key = (q.shape, q.dtype, cache.keys.shape[2], before)
    if key not in plan.prepared:
        plan.prepared[key] = [
            _prepare_batch(q, cache, plan, sequences, before)
            for sequences in _group_sequences(cache, plan, before)
        ]
    batches = plan.prepared[key]
    if len(batches) == 1:  # it holds every token, in order
        return _attend_batch(q, cache, batches[0], scale)
    out = q.new_empty(q.shape)
    for batch in batches:
        out[batch.tokens] = _attend_batch(q[batch.tokens], cache, batch, scale)
    return out


def _attend_batch(q: Tensor, cache: PagedCache, batch: _Batch, scale: float) -> Tensor:
    k, v = cache.read(batch.slots)
    if batch.kernel is None:
        return attention(q[:, None], k[:, None], v[:, None], batch.mask, scale=scale)[:, 0]
    size, (_, kv_heads, head_dim) = batch.size, k.shape
    k = k.view(size, -1, kv_heads, head_dim).transpose(0, 1)
    v = v.view(size, -1, kv_heads, head_dim).transpose(0, 1)
    # The heads that share a key head become rows of it, so that the keys are read once.
    new = q.shape[0] // size
    rows = q.reshape(size, new, kv_heads, -1, head_dim).permute(1, 3, 0, 2, 4).flatten(0, 1)
    out = batch.kernel.forward(rows, k, v, batch.mask, Options(scale, needs_lse=False)).out
    return out.view(new, -1, size, kv_heads, head_dim).permute(2, 0, 3, 1, 4).reshape(q.shape)


def _span(plan: PagedPlan, sequence: int, before: int | None) -> int:
    """Count the last tokens of a sequence that any of its new tokens sees."""
    length = plan.lengths[sequence]
    return length if before is None else min(length, plan.new_tokens[sequence] + before)


def _group_sequences(cache: PagedCache, plan: PagedPlan, before: int | None) -> list[list[int]]:
    """Group sequences of similar length, so that little padding is gathered."""
    budget = _CPU_BATCH_BYTES if cache.keys.is_cpu else _DEVICE_BATCH_BYTES
    most_slots = budget // (2 * cache.keys.stride(1) * cache.keys.element_size())
    sizes = [(new, _span(plan, i, before), i) for i, new in enumerate(plan.new_tokens)]
    groups: list[list[int]] = []
    for new, span, sequence in sorted(sizes):
        alike = groups and new <= _FEW_TOKENS and plan.new_tokens[groups[-1][0]] == new
        if alike and (len(groups[-1]) + 1) * span <= most_slots:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return [sorted(group) for group in groups]


def _prepare_batch(
    q: Tensor, cache: PagedCache, plan: PagedPlan, sequences: list[int], before: int | None
) -> _Batch:
    new, kv_heads = plan.new_tokens[sequences[0]], cache.keys.shape[2]
    span = max(_span(plan, sequence, before) for sequence in sequences)
    members = np.array(sequences)[:, None]
    # Sequences are aligned at their ends. A short one is padded with its own first token, since
    # other slots may hold anything.
    positions = np.array(plan.lengths)[members] + np.arange(-span, 0)  # [size, span]
    slots = _index(plan.slots(members, positions.clip(min=0)), q.device)
    tokens = _index(np.array(plan.query_bounds)[members] + np.arange(new), q.device)
    if new > _FEW_TOKENS:
        return _Batch(tokens, slots, 1, AttentionMask(before=before, after=0), None)
    distance = np.arange(span - new, span)[:, None] - np.arange(span)  # [new, span]
    hidden = (positions[:, None] < 0) | (distance < 0)
    if before is not None:
        hidden |= distance > before
    bias = None
    if hidden.any():
        rows = hidden if new == 1 else hidden.repeat(q.shape[1] // kv_heads, axis=1)
        bias = additive(to_device([torch.from_numpy(rows[:, None])], q.device)[0], q.dtype)
    kernel = choose_kernel(Case(q.device, q.dtype, kv_heads, q.shape[2], bias is not None, False))
    return _Batch(tokens, slots, len(sequences), AttentionMask(bias), kernel)


def _index(rows: NDArray[np.int64], device: torch.device) -> Tensor | slice:
    """Return consecutive rows as a slice, which selects them without a copy."""
    rows = rows.ravel()
    if (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return to_device([torch.from_numpy(rows)], device)[0]
