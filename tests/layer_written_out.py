"""A whole attention layer written out in float64, as the source of golden outputs."""

import torch


def layer_written_out(weights, heads, query, key=None, mask=None, causal=False):
    """`weights` is a whole state dict, and the tokens are [s, b, d]. A QK norm is a layer norm."""
    size = weights["proj_out.weight"].shape[1] // heads

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def layer_norm(name, x):
        x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    key = query if key is None else key
    if "proj_qkv.weight" in weights:
        q, kv = linear("proj_qkv", query).tensor_split([heads * size], dim=-1)
        k, v = kv.chunk(2, dim=-1)
    elif "proj_kv.weight" in weights:
        q, (k, v) = linear("proj_q", query), linear("proj_kv", key).chunk(2, dim=-1)
    else:
        q, k, v = linear("proj_q", query), linear("proj_k", key), linear("proj_v", key)
    q, k, v = (x.unflatten(-1, (-1, size)) for x in (q, k, v))
    if "q_norm.weight" in weights:
        q, k = layer_norm("q_norm", q), layer_norm("k_norm", k)
    k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))

    scores = torch.einsum("ibhe,jbhe->bhij", q, k) / size**0.5
    if causal:
        scores = scores + torch.full(scores.shape[2:], -torch.inf).triu(1)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(mask[:, None, None], -torch.inf)
    elif mask is not None:
        scores = scores + mask
    out = torch.einsum("bhij,jbhe->ibhe", scores.softmax(-1), v)
    return linear("proj_out", out.flatten(2))
