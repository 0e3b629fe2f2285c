"""The gated delta net, token by token."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def rule_written_out(q, k, v, log_decay, beta, state=None):
    """Return the outputs for [s, b, heads, ...], and the last state."""
    ratio, width = v.shape[2] // k.shape[2], k.shape[3]
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(ratio, 2)[..., None] for x in (q, k))
    state = v.new_zeros(*v.shape[1:3], width, v.shape[3]) if state is None else state
    outputs = []
    for query, key, value, decay, rate in zip(q, k, v, log_decay.exp(), beta, strict=True):
        state = state * decay[..., None, None]
        error = value - (key * state).sum(2)
        state = state + key * (rate[..., None] * error)[:, :, None]
        outputs.append((query * state).sum(2) / width**0.5)
    return torch.stack(outputs), state


def by_document(function, bounds, *tensors):
    spans = [slice(start, stop) for start, stop in pairwise(bounds) if start < stop]
    return torch.cat([function(*(x[span] for x in tensors)) for span in spans])


def layer_written_out(weights, x, key_heads, padding=None, bounds=None):
    """The layer as a formula of its full weights, for [s, b, d]."""
    if padding is not None:
        x = x * ~padding.T[..., None]
    if bounds is not None:
        return by_document(lambda part: layer_written_out(weights, part, key_heads), bounds, x)
    qkv, z, b, a = (x @ weights[f"in_proj_{name}.weight"].T for name in ("qkv", "z", "b", "a"))
    taps = weights["conv1d.weight"]
    windows = F.pad(qkv, (0, 0, 0, 0, taps.shape[2] - 1, 0)).unfold(0, taps.shape[2], 1)
    qk, v = F.silu((windows * taps[:, 0]).sum(-1)).tensor_split([-z.shape[2]], 2)
    q, k = qk.unflatten(2, (2, key_heads, -1)).unbind(2)
    v, z = (each.unflatten(2, (a.shape[2], -1)) for each in (v, z))
    log_decay = -weights["A_log"].exp() * (a + weights["dt_bias"]).exp().log1p()
    out, _ = rule_written_out(q, k, v, log_decay, b.sigmoid())
    out = out / (out.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights["norm.weight"]
    return (out * F.silu(z)).flatten(2) @ weights["out_proj.weight"].T
