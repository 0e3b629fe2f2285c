"""The networks written in plain operators, for float64 on the host.

They use none of our layers, kernels or collectives, and so cannot share their faults. Tokens are
the full sequence, [s, b, d], and `w` is a full state dict.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]

EPS = 1e-6
THETA = 10_000.0


def dit_block(
    w: Weights, heads: int, x: Tensor, text: Tensor, modulation: Tensor, text_mask: Tensor
) -> Tensor:
    """Wan's block, whose QK norm spans the heads."""

    def project(name: str, query: Tensor, key: Tensor) -> list[Tensor]:
        q = _rms_norm(w, f"{name}.q_norm", _linear(w, f"{name}.proj_q", query))
        k = _rms_norm(w, f"{name}.k_norm", _linear(w, f"{name}.proj_k", key))
        v = _linear(w, f"{name}.proj_v", key)
        return [each.unflatten(-1, (heads, -1)) for each in (q, k, v)]

    shift, scale, gate, *for_mlp = (w["modulation.table"] + modulation).unbind(1)
    normed = _modulated(x, shift, scale)
    q, k, v = project("attn", normed, normed)
    x = x + gate * _linear(w, "attn.proj_out", _attention(_rotated(q), _rotated(k), v))
    q, k, v = project("cross_attn", _standardized(x) * w["norm2.weight"] + w["norm2.bias"], text)
    x = x + _linear(w, "cross_attn.proj_out", _attention(q, k, v, text_mask[:, None, None]))
    return _plus_feed_forward(w, "mlp", x, *for_mlp)


def dual_stream_block(
    w: Weights, heads: int, image: Tensor, text: Tensor, condition: Tensor
) -> tuple[Tensor, Tensor]:
    """Flux's first kind of block. Each stream counts its positions from 0."""
    values = _linear(w, "modulation.linear", F.silu(condition)).chunk(6, -1)
    text_values = _linear(w, "text_modulation.linear", F.silu(condition)).chunk(6, -1)
    of_image = _rotated_heads(w, "attn.image", heads, _modulated(image, *values[:2]))
    of_text = _rotated_heads(w, "attn.text", heads, _modulated(text, *text_values[:2]))
    both = _attention(*(torch.cat(pair) for pair in zip(of_image, of_text, strict=True)))
    image = image + values[2] * _linear(w, "attn.image.proj_out", both[: len(image)])
    text = text + text_values[2] * _linear(w, "attn.text.proj_out", both[len(image) :])
    return (
        _plus_feed_forward(w, "mlp", image, *values[3:]),
        _plus_feed_forward(w, "text_mlp", text, *text_values[3:]),
    )


def single_stream_block(w: Weights, heads: int, x: Tensor, condition: Tensor) -> Tensor:
    """Flux's second kind of block."""
    shift, scale, gate = _linear(w, "modulation.linear", F.silu(condition)).chunk(3, -1)
    normed = _modulated(x, shift, scale)
    attended = _attention(*_rotated_heads(w, "attn", heads, normed))
    side = F.gelu(_linear(w, "proj_mlp", normed), approximate="tanh")
    return x + gate * _linear(w, "proj_out", torch.cat([attended, side], -1))


def language_model(w: Weights, layers: int, heads: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Qwen3, for ids of [s, b]. Return the last hidden states and the logits."""
    x = w["model.embed_tokens.weight"][ids]
    later = torch.ones(len(ids), len(ids), dtype=torch.bool).triu(1)
    for name in (f"model.layers.{index}" for index in range(layers)):
        fused = _linear(w, f"{name}.attn.proj_qkv", _rms_norm(w, f"{name}.norm1", x))
        fused = fused.unflatten(-1, (-1, len(w[f"{name}.attn.q_norm.weight"])))
        q, (k, v) = fused[:, :, :heads], fused[:, :, heads:].chunk(2, 2)
        q = _rotated(_rms_norm(w, f"{name}.attn.q_norm", q), interleaved=False)
        k = _rotated(_rms_norm(w, f"{name}.attn.k_norm", k), interleaved=False)
        k, v = (each.repeat_interleave(heads // each.shape[2], 2) for each in (k, v))
        x = x + _linear(w, f"{name}.attn.proj_out", _attention(q, k, v, later))
        inner = _linear(w, f"{name}.mlp.net.0.proj", _rms_norm(w, f"{name}.norm2", x))
        value, gate = inner.chunk(2, -1)
        x = x + _linear(w, f"{name}.mlp.net.2", value * F.silu(gate))
    hidden = _rms_norm(w, "model.norm", x)
    return hidden, _linear(w, "lm_head", hidden)


def mixture(w: Weights, top_k: int, x: Tensor) -> Tensor:
    """Every expert takes every token, and those that were not picked have the weight 0."""
    logits = _linear(w, "router", x)
    weights = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    gate, value = torch.einsum("sbd,eid->sbei", x, w["experts.gate_up_proj"]).chunk(2, -1)
    inner = F.silu(gate) * value * weights.softmax(-1)[..., None]
    return torch.einsum("sbei,edi->sbd", inner, w["experts.down_proj"])


def gated_attention_with_sinks(w: Weights, head_size: int, x: Tensor, hidden: Tensor) -> Tensor:
    q, gate = _linear(w, "proj_q", x).unflatten(-1, (-1, 2, head_size)).unbind(3)
    k, v = (_linear(w, f"proj_{role}", x).unflatten(-1, (-1, head_size)) for role in "kv")
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    terms = (torch.einsum("ibhe,jbhe->bhij", q, k) / head_size**0.5).exp().masked_fill(hidden, 0)
    weights = terms / (terms.sum(-1, keepdim=True) + w["sinks.weight"].exp()[:, None, None])
    attended = torch.einsum("bhij,jbhe->ibhe", weights, v) * gate.sigmoid()
    return _linear(w, "proj_out", attended.flatten(2))


def delta_net(w: Weights, key_heads: int, eps: float, x: Tensor) -> Tensor:
    """The gated delta rule, token by token. All heads are equally wide."""
    taps, size = w["conv1d.weight"][:, 0], len(w["norm.weight"])
    inputs = F.pad(_linear(w, "in_proj_qkv", x), (0, 0, 0, 0, taps.shape[1] - 1, 0))
    mixed = F.silu((inputs.unfold(0, taps.shape[1], 1) * taps).sum(-1)).unflatten(-1, (-1, size))
    q, k, v = mixed.tensor_split([key_heads, 2 * key_heads], 2)
    q, k = (each / (each.square().sum(-1, keepdim=True) + EPS).sqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[2] // key_heads, 2)[..., None] for each in (q, k))
    beta = _linear(w, "in_proj_b", x).sigmoid()[..., None, None]
    rate = w["A_log"].exp() * F.softplus(_linear(w, "in_proj_a", x) + w["dt_bias"])
    state, outputs = x.new_zeros(*v.shape[1:], size), []
    for token, value in enumerate(v[..., None, :]):
        state = state * (-rate[token]).exp()[..., None, None]
        state = state + beta[token] * k[token] * (value - k[token].mT @ state)
        outputs.append((q[token] * state).sum(-2) / size**0.5)
    gate = F.silu(_linear(w, "in_proj_z", x))
    normed = _of_unit_size(torch.stack(outputs), eps) * w["norm.weight"]
    return _linear(w, "out_proj", normed.flatten(2) * gate)


def _linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _of_unit_size(x: Tensor, eps: float = EPS) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _rms_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    return _of_unit_size(x) * w[f"{name}.weight"]


def _standardized(x: Tensor) -> Tensor:
    return _of_unit_size(x - x.mean(-1, keepdim=True))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return _standardized(x) * (1 + scale) + shift


def _plus_feed_forward(
    w: Weights, name: str, x: Tensor, shift: Tensor, scale: Tensor, gate: Tensor
) -> Tensor:
    inner = _linear(w, f"{name}.net.0.proj", _modulated(x, shift, scale))
    return x + gate * _linear(w, f"{name}.net.2", F.gelu(inner, approximate="tanh"))


def _rotated_heads(w: Weights, name: str, heads: int, x: Tensor) -> list[Tensor]:
    q, k, v = (_linear(w, f"{name}.proj_{role}", x).unflatten(-1, (heads, -1)) for role in "qkv")
    q, k = _rms_norm(w, f"{name}.q_norm", q), _rms_norm(w, f"{name}.k_norm", k)
    return [_rotated(q), _rotated(k), v]


def _rotated(x: Tensor, interleaved: bool = True) -> Tensor:
    """Turn each pair of features of [s, b, h, e] by its position times its frequency."""
    length, _, _, size = x.shape
    frequencies = THETA ** (-torch.arange(0, size, 2, dtype=x.dtype) / size)
    angles = torch.arange(length, dtype=x.dtype)[:, None, None, None] * frequencies
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.stack(turned, -1 if interleaved else -2).flatten(-2)


def _attention(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None = None) -> Tensor:
    scores = torch.einsum("ibhe,jbhe->bhij", q, k) / q.shape[-1] ** 0.5
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("bhij,jbhe->ibhe", scores.softmax(-1), v).flatten(2)
