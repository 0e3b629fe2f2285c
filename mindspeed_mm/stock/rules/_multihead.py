"""The rule for `nn.MultiheadAttention`, whose function would hide its operators from the others."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ._table import Operator, require, rule


@rule("F.multi_head_attention_forward")
def multi_head_attention(
    _: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    need_weights: bool,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    use_separate_proj_weight: bool,
    q_proj_weight: Tensor,
    k_proj_weight: Tensor,
    v_proj_weight: Tensor,
    static_k: Tensor | None,
    static_v: Tensor | None,
    average_attn_weights: bool,
) -> tuple[Tensor, None]:
    """The inputs are `[s, b, d]`. The module has made both masks additive."""
    require(not need_weights and not add_zero_attn and query.ndim == key.ndim == value.ndim == 3)
    require(all(x is None for x in (key_bias, value_bias, static_k, static_v)))
    require(query.shape[1:] == (key.shape[1], width) and key.shape[:2] == value.shape[:2])
    require(attn_mask is not None or not is_causal)
    is_causal = is_causal and key_padding_mask is None  # it only describes `attn_mask`
    scores = (query.shape[1], heads, len(query), len(key))
    mask = None if is_causal else _joined_mask(attn_mask, key_padding_mask, scores)
    if use_separate_proj_weight or in_weight is None:
        weights: tuple[Tensor, ...] = q_proj_weight, k_proj_weight, v_proj_weight
    else:
        weights = in_weight.chunk(3)
    biases = (None,) * 3 if in_bias is None else in_bias.chunk(3)
    q, k, v = (
        F.linear(*each).unflatten(2, (heads, -1)).permute(1, 2, 0, 3)  # [b, h, s, e]
        for each in zip((query, key, value), weights, biases, strict=True)
    )
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout if training else 0.0, is_causal)
    return F.linear(out.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias), None


def _joined_mask(
    mask: Tensor | None, padding: Tensor | None, scores: tuple[int, int, int, int]
) -> Tensor | None:
    batch, heads, queries, keys = scores
    require(all(x is None or x.is_floating_point() for x in (mask, padding)))
    if mask is not None:
        require(mask.shape in ((queries, keys), (batch * heads, queries, keys)))
        mask = mask.reshape(scores) if mask.ndim == 3 else mask
    if padding is None:
        return mask
    require(padding.shape == (batch, keys))
    return padding[:, None, None] if mask is None else mask + padding[:, None, None]
