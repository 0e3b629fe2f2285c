"""torch_npu's paged inference attention, RMS norm, rotation and SwiGLU on the CPU."""

from itertools import pairwise

import torch

from .common import Block, band, pack, paged_sequences, register, require, sequences

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def install(library, calls):
    register(library, "npu_fused_infer_attention_score", infer_attention, "CPU", calls)
    for function in (rms_norm, rotary_mul, swiglu):
        register(library, f"npu_{function.__name__}", function, "CompositeImplicitAutograd", calls)


def check_compressed(mask):
    require(mask.shape == (2048, 2048), "the compressed mask is 2048 x 2048")
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask is bool or uint8")
    some = torch.tensor([0, 1, 2, 1023, 1024, 2046, 2047])  # all of it would slow every test
    above = some > some[:, None]
    require(torch.equal(mask[some[:, None], some].bool(), above), "it is True above the diagonal")


def check_paged_lengths(call):
    ends, lengths = call.actual_seq_lengths, call.actual_seq_lengths_kv
    require(ends and lengths and len(ends) == len(lengths), "TND needs both lists of lengths")
    require(len(ends) <= 4096, "at most 4096 sequences")
    new = [b - a for a, b in pairwise([0, *ends])]
    require(min(new) >= 0 and ends[-1] == len(call.query), "query lengths are cumulative")
    require(max(new) > 1 or max(lengths) <= 262_144, "decoding takes at most 262144 keys")
    blocks = sum(-(-length // call.block_size) for length in lengths)
    require(blocks <= len(call.key), f"the sequences have {blocks} blocks, more than the cache")
    table = call.block_table
    require(table.dim() == 2 and table.is_contiguous(), "block_table is a contiguous matrix")
    require(0 <= table.min() <= table.max() < len(call.key), "a block id is outside the cache")


def infer_attention(call):
    q, heads = call.query, call.num_heads
    kv_heads = call.num_key_value_heads or heads
    require(
        call.input_layout == "TND" and call.block_table is not None, "only paged TND is modelled"
    )
    require(
        q.dtype in DTYPES[:2] and q.dtype == call.key.dtype, "a paged cache is in half precision"
    )
    require(q.shape[1] == heads <= 64 * kv_heads, "num_heads is wrong, or the ratio above 64")
    require(call.block_size in (128, 256, 384, 512), "block_size is a multiple of 128, up to 512")
    require(call.key.shape[1:] == (call.block_size, kv_heads * q.shape[2]), "wrong cache shape")
    require(call.key.shape == call.value.shape, "key and value differ in shape")
    require(call.key.shape[2] <= 65535, "a token's keys have at most 65535 elements")
    # The operator's page lists 128 and 192. Inference engines on newer CANNs also pass 64.
    require(q.shape[2] in (64, 128, 192) and heads <= 256, "up to 256 heads of 64, 128 or 192")
    require(all(x.is_contiguous() for x in (call.key, call.value)), "the cache is contiguous")
    require(call.atten_mask is not None or call.sparse_mode == 0, "this sparse_mode needs a mask")
    check_paged_lengths(call)
    keys, values = (
        paged_sequences(
            x.unflatten(2, (kv_heads, -1)), call.block_table, call.actual_seq_lengths_kv
        )
        for x in (call.key, call.value)
    )
    outs = []
    queries = sequences(q, [0, *call.actual_seq_lengths])
    for query, key, value in zip(queries, keys, values, strict=True):
        sq, sk, hidden = query.shape[2], key.shape[2], None
        if call.atten_mask is not None:
            require(call.sparse_mode in (3, 4), f"sparse_mode {call.sparse_mode} is not modelled")
            check_compressed(call.atten_mask)
            window = (sk, 0) if call.sparse_mode == 3 else (call.pre_tokens, call.next_tokens)
            hidden = band(sq, sk, *window)
        outs.append(Block(query, key, value, call.scale, hidden=hidden).forward()[0])
    return pack(outs), torch.zeros(1)


def rms_norm(call):
    x, gamma = call.x, call.gamma
    require(x.dtype in DTYPES and gamma.dtype == x.dtype, "x and gamma share a supported dtype")
    require(2 <= x.dim() <= 8 and x.numel(), "x has 2 to 8 axes, none empty")
    require(gamma.shape == x.shape[-1:], "gamma matches the last axis")
    rstd = (x.float().square().mean(-1, keepdim=True) + call.epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def rotary_mul(call):
    x, cos, sin = call.x, call.r1, call.r2
    require(x.dtype in DTYPES and x.dtype == cos.dtype == sin.dtype, "one supported dtype")
    require(x.dim() == 4 and x.numel() and cos.shape == sin.shape, "four axes, none empty")
    length, batch, heads, width = x.shape
    require(width % 2 == 0 and width < 896, "heads are even and narrower than 896")
    features = torch.arange(width)
    if call.rotary_mode == "half":
        require(max(batch, heads) < 1000, "B and N are below 1000")
        shapes = (length, 1, 1, width), (length, batch, 1, width), x.shape
        partner = (features + width // 2) % width
    else:
        require(call.rotary_mode == "interleave", f"unknown mode {call.rotary_mode!r}")
        require(batch * heads < 1000, "B * N is below 1000")
        shapes = [(length, 1, 1, width)]
        partner = features ^ 1
    require(cos.shape in shapes, f"the tables are {list(cos.shape)}")
    turned = x[..., partner].float() * (features - partner).sign()
    return (x.float() * cos + turned * sin).to(x.dtype)


def swiglu(call):
    x = call.x
    require(x.dtype in DTYPES and x.is_contiguous() and x.numel(), "x is contiguous, not empty")
    require(x.shape[call.dim] % 2 == 0, "the axis is even")
    gate, up = x.float().chunk(2, call.dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)
