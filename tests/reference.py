"""Attention written out in float64. It shares no code with the package."""

import torch


def visible_keys(mask, sq, sk):
    """Return [Sq, Sk], True where the band and the segments of an AttentionMask show a key."""
    visible = torch.ones(sq, sk, dtype=torch.bool)
    if mask.after is not None:
        visible = visible.tril(sk - sq + mask.after)
    if mask.before is not None:
        visible = visible.triu(sk - sq - mask.before)
    if mask.segments is not None:
        queries, keys = mask.segments
        together = torch.zeros_like(visible)
        for n in range(len(queries) - 1):
            together[queries[n] : queries[n + 1], keys[n] : keys[n + 1]] = True
        visible &= together
    return visible


def scores_written_out(q, k, mask=None, scale=None):
    """Return the scaled and masked scores, [B, N, Sq, Sk], on the CPU."""
    q, k = q.cpu().double(), _for_each_query_head(k, q)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = torch.einsum("ibnd,jbnd->bnij", q, k) * scale
    if mask is None:
        return scores
    if mask.tensor is not None and mask.tensor.dtype == torch.bool:
        scores = scores.masked_fill(mask.tensor.cpu(), -torch.inf)
    elif mask.tensor is not None:
        scores = scores + mask.tensor.cpu().double()
    return scores.masked_fill(~visible_keys(mask, len(q), len(k)), -torch.inf)


def attention_written_out(q, k, v, mask=None, scale=None, sinks=None):
    """Attend [Sq, B, N, D] queries to [Sk, B, Nk, D] keys and values, differentiably.

    `mask` is None or has the fields of an AttentionMask. A row with no visible key gives zeros.
    `sinks`, [N], add to the denominator of the softmax.
    """
    scores = scores_written_out(q, k, mask, scale)
    if sinks is not None:
        total = scores.exp().sum(-1, keepdim=True) + sinks.cpu().double().exp()[:, None, None]
        return torch.einsum("bnij,jbnd->ibnd", scores.exp() / total, _for_each_query_head(v, q))
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return torch.einsum("bnij,jbnd->ibnd", weights, _for_each_query_head(v, q))


def _for_each_query_head(x, q):
    heads, kv_heads = q.shape[2], x.shape[2]
    return x.cpu().double()[:, :, [n * kv_heads // heads for n in range(heads)]]
