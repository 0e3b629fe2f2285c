"""The short way through a decoder's attention layer during generation.

For one token, locating tokens and reshaping heads one by one would take longer than the products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ._opened import STAGES

if TYPE_CHECKING:
    from ._parallel import KeyValueCache, ParallelAttention


def has_short_way(layer: ParallelAttention, base: type, x: Tensor, table: Any) -> bool:
    """Say whether this is fused, rotary self-attention on tokens that all ranks hold whole."""
    return (
        type(layer) is base
        and layer.is_qkv_concat
        and not layer.training
        and isinstance(table, Tensor)
        and x.dim() == 3
        and getattr(layer.rope, "same_for_all_heads", False)
        and not (layer.sequence_parallel and layer.parallel.tp_size > 1)
        and layer.__dict__.keys().isdisjoint(STAGES)
    )


def attend_cached(
    layer: ParallelAttention, x: Tensor, table: Tensor, cache: KeyValueCache
) -> Tensor:
    """Give the result of the three stages for [s, b, d]. The linears' hooks and adapters run."""
    assert layer.rope is not None
    heads, shared = layer.num_attention_heads_per_partition, layer.num_key_value_heads_per_partition
    length, batch, _ = x.shape
    qkv = layer.proj_qkv(x).view(length, batch, heads + 2 * shared, layer.head_dim)
    if layer.use_qk_norm:
        q, k, v = qkv.split_with_sizes((heads, shared, shared), 2)
        q, k, v = layer._prepare_heads(layer.local_heads, q, k, v, table)
    else:
        qk, v = qkv.split_with_sizes((heads + shared, shared), 2)
        q, k = layer.rope.apply_rotary_pos_emb(qk, table).split_with_sizes((heads, shared), 2)
    return layer.proj_out(cache.attend(layer, q, k, v).flatten(2))
