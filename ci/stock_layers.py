"""Our layers written with plain PyTorch, as diffusers and transformers write them, to time beside.

Each function takes one of our layers for its weights, and tokens as [s, b, d].
"""

import torch
import torch.nn.functional as F

HEAD_SIZE = 128


def attend(q, k, v, visible=None, causal=False):
    by_head = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    grouped = q.shape[2] != k.shape[2]
    out = F.scaled_dot_product_attention(*by_head, visible, is_causal=causal, enable_gqa=grouped)
    return out.permute(2, 0, 1, 3)


def linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def rms_norm(layer, x):
    return F.rms_norm(x, x.shape[-1:], layer.weight, 1e-6)


def attention(layer, x, source, rotate=lambda x: x, qk_norm=False, causal=False):
    q, k, v = linear(layer.proj_q, x), linear(layer.proj_k, source), linear(layer.proj_v, source)
    if qk_norm:
        q, k = rms_norm(layer.q_norm, q), rms_norm(layer.k_norm, k)
    q, k, v = (x.unflatten(-1, (-1, HEAD_SIZE)) for x in (q, k, v))
    return linear(layer.proj_out, attend(rotate(q), rotate(k), v, causal=causal).flatten(2))


def wan_block(block, x, text, modulation, table):
    def rotate(x):
        cos, sin = table[..., ::2].chunk(2, 2)
        even, odd = x[..., ::2], x[..., 1::2]
        turned = (even * cos - odd * sin).type_as(x), (even * sin + odd * cos).type_as(x)
        return torch.stack(turned, -1).flatten(-2)

    def normed(x, *affine):
        return F.layer_norm(x.float(), x.shape[-1:], *(p.float() for p in affine), eps=1e-6)

    shift, scale, gate, *for_mlp = (block.modulation.table + modulation.float()).unbind(1)
    h = (normed(x) * (1 + scale) + shift).type_as(x)
    x = (x.float() + attention(block.attn, h, h, rotate, qk_norm=True) * gate).type_as(x)
    h = normed(x, block.norm2.weight, block.norm2.bias).type_as(x)
    x = x + attention(block.cross_attn, h, text, qk_norm=True)
    shift, scale, gate = for_mlp
    h = (normed(x) * (1 + scale) + shift).type_as(x)
    h = linear(block.mlp.net[2], F.gelu(linear(block.mlp.net[0].proj, h), approximate="tanh"))
    return (x.float() + h.float() * gate).type_as(x)


def llama_layer(layer, x, table):
    def rotate(x):
        (cos, sin), (first, second) = table.chunk(2, 2), x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    h = rms_norm(layer.norm1, x)
    x = x + attention(layer.attn, h, h, rotate, causal=True)
    value, gate = linear(layer.mlp.net[0].proj, rms_norm(layer.norm2, x)).chunk(2, -1)
    return x + linear(layer.mlp.net[2], F.silu(gate) * value)
