"""The rule for `scaled_dot_product_attention`, which runs on our exchanges with our kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.mask import has_band
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import KernelOptions, SoftmaxCore
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.partition import Partition, Span
from mindspeed_mm.stock.tensors.movement import positions_of, rank_order
from mindspeed_mm.stock.tensors.operands import full, gathered, local_part
from mindspeed_mm.stock.tensors.ownership import Ownership
from mindspeed_mm.stock.tensors.symbolic_mask import SymbolicMask
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._broadcasting import matched
from ._table import Operator, require, rule, sharded

BATCH, HEADS, TOKENS, FEATURES = range(4)


@rule("F.scaled_dot_product_attention")
def attention(
    func: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.ndim == key.ndim == value.ndim == 3:
        heads = query[None], key[None], value[None]
        return func(*heads, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    require(query.ndim == key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3])
    require(query.shape.numel() and key.shape.numel() and dropout_p < 1)
    require(query.shape[HEADS] % key.shape[HEADS] == 0 and query.shape[-1] == key.shape[-1])
    if query.shape[BATCH] != key.shape[BATCH]:
        require(key.shape[BATCH] == 1)
        key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    lead = sharded(next((x for x in (query, key, value) if isinstance(x, Sharded)), None))
    require(lead.sharded_dim != FEATURES)
    masks = _masks(attn_mask, is_causal, query.shape, key.shape[TOKENS])
    options = KernelOptions(query.shape[-1] ** -0.5 if scale is None else scale, dropout_p)
    attend = _across_ranks if lead.sharded_dim == TOKENS else _on_each_rank
    if len(masks) == 1:
        return attend(query, key, value, masks[0], options, lead)
    samples = zip(query.split(1), key.split(1), value.split(1), masks, strict=True)
    return torch.cat([attend(*each, options, _like(lead, each[:3])) for each in samples])


def _like(lead: Sharded, tensors: Sequence[Tensor]) -> Sharded:
    return next(x for x in tensors if isinstance(x, Sharded) and x.sharded_dim == lead.sharded_dim)


def _masks(
    given: Tensor | None, is_causal: bool, shape: Sequence[int], keys: int
) -> Sequence[AttentionMask]:
    """Return one mask for the batch, or one for each sample."""
    batch, heads, queries, _ = shape
    if given is None:
        return [AttentionMask(after=queries - keys if is_causal else None)]
    scores = (batch, heads, queries, keys)
    require(not is_causal and torch.broadcast_shapes(given.shape, scores) == scores)
    fits = given.shape[-2:] == (queries, keys)
    if isinstance(given, SymbolicMask) and fits and not given.aliases.was_edited:
        return given.masks
    tensor = full(given)[(None,) * (4 - given.ndim)]
    if not tensor.requires_grad:  # what was only expanded need not be copied, nor reach the kernel
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    tensor = ~tensor if tensor.dtype == torch.bool else tensor
    return [AttentionMask(tensor.expand(-1, -1, -1, keys))]


def _across_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    options: KernelOptions,
    lead: Sharded,
) -> Tensor:
    """Attend over sharded tokens. The exchanges take them rank by rank, so the mask does too."""
    parallel, rank, heads = lead.dispatcher.parallel, lead.group.rank, query.shape[HEADS]
    queries = _ownership(query, mask, lead)
    q = local_part(query, TOKENS, queries, rank)
    mask = _reordered(mask, TOKENS, queries)
    # With fewer heads than ranks, as in a VAE, Ulysses would leave ranks without work.
    if _has_sharded_tokens(key) and heads >= parallel.groups.ulysses.size:
        keys = _ownership(key, mask, lead)
        k, v = (local_part(x, TOKENS, keys, rank) for x in (key, value))
        mask, key_partition = _reordered(mask, FEATURES, keys), keys.partition
    else:
        k, v = (gathered(x) if _has_sharded_tokens(x) else full(x) for x in (key, value))
        key_partition = Partition((key.shape[TOKENS],))
    q, k, v = _for_kernel(q, k, v)
    all_heads = Heads(Span(0, heads), heads // key.shape[HEADS])
    core = SoftmaxCore(parallel, all_heads, queries.partition, key_partition, mask, options)
    core.in_groups(q, math.prod(q.shape[1:]), key.shape[HEADS])
    out = route.attend(core, q, k, v).unflatten(2, q.shape[2:])
    return lead.result(_from_kernel(out, value), TOKENS, queries)


def _has_sharded_tokens(x: Tensor) -> TypeGuard[Sharded]:
    return isinstance(x, Sharded) and x.sharded_dim == TOKENS


def _ownership(x: Tensor, mask: AttentionMask, lead: Sharded) -> Ownership:
    """A band or segments count positions, so they need the tokens in their true order."""
    needs_order = has_band(mask) or mask.segments is not None
    if _has_sharded_tokens(x) and (x.ownership.is_in_rank_order or not needs_order):
        return x.ownership
    return Ownership.balanced(x.shape[TOKENS], lead.group.size)


def _reordered(mask: AttentionMask, dim: int, ownership: Ownership) -> AttentionMask:
    if mask.tensor is None or ownership.is_in_rank_order or mask.tensor.shape[dim] == 1:
        return mask
    return replace(mask, tensor=rank_order(ownership).of(mask.tensor, dim))


def _on_each_rank(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    options: KernelOptions,
    lead: Sharded,
) -> Tensor:
    """Attend for this rank's samples or heads, as a temporal attention does. Nothing is sent."""
    dim, group = lead.sharded_dim, lead.group
    require(query.shape[dim] == key.shape[dim])
    q, k, v = _for_kernel(*[matched(x, dim, lead) for x in (query, key, value)])
    if mask.tensor is not None and mask.tensor.shape[dim] > 1:
        mask = replace(mask, tensor=positions_of(lead.ownership, group.rank).of(mask.tensor, dim))
    stream = lead.dispatcher.parallel.groups.stage.rank
    out = backends.attention(
        q, k, v, mask, scale=options.scale, dropout=options.dropout, dropout_stream=stream
    )
    return lead.result(_from_kernel(out, value))


def _for_kernel(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return `[s, b, h, e]`. The kernels know one head size, and zeros change no product."""
    width = max(x.shape[-1] for x in tensors)
    padded = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in tensors)
    return backends.autocast_inputs(*[x.permute(2, 0, 1, 3) for x in padded])


def _from_kernel(out: Tensor, value: Tensor) -> Tensor:
    return out[..., : value.shape[-1]].permute(1, 2, 0, 3)
