"""CPU kernels for torch's CUDA attention operators. Schemas and derivatives are torch's own."""

from functools import partial
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.nn.functional as F

from mindspeed_mm.backends import cuda

from . import cuda_cudnn, cuda_flex, grouped
from .common import (
    HALF,
    Block,
    band,
    check_aligned,
    draw_seed,
    open_library,
    pack,
    paged_sequences,
    register,
    require,
    scale_of,
    sequences,
)

MULTIPROCESSORS = 108  # of an A100


def install(stack, calls, flash="FA2", capability=(8, 0), block_tables=True, cudnn=92801):
    library = open_library(stack, "aten", "IMPL")
    for name, function in {
        "_flash_attention_forward": partial(flash_forward, flash),
        "_flash_attention_backward": partial(flash_backward, flash),
        "_scaled_dot_product_efficient_attention": efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    }.items():
        register(library, name, function, "CPU", calls)
    cuda_cudnn.install(stack, library, calls, capability, cudnn)
    cuda_flex.install(stack, calls)
    grouped.install_cuda(library, calls, capability)
    active = None if flash == "FA2" else flash
    for change in (
        patch("torch.nn.attention.current_flash_attention_impl", lambda: active, create=True),
        patch.object(cuda, "_capability", lambda device: capability),
    ):
        stack.enter_context(change)
    if not block_tables:
        stack.enter_context(patch.object(cuda, "_has_block_tables", lambda: False))


def flash_hidden(version, call, sq, sk):
    longest = call.key.shape[1] if call.cum_seq_q is None else call.max_k
    left, right = (-1 if n is None else n for n in (call.window_size_left, call.window_size_right))
    require(min(left, right) >= -1, "a window cannot be negative")
    right = 0 if call.is_causal else right
    if version == "FA2":  # it takes Sk for "unbounded", which is too little when Sq is larger
        left, right = (-1 if side >= longest else side for side in (left, right))
        if max(left, right) >= 0:
            left, right = (longest if side < 0 else side for side in (left, right))
    return band(sq, sk, *(sq + sk if side < 0 else side for side in (left, right)))


def flash_bounds(offsets, tokens, longest):
    require(offsets.dtype == torch.int32, "offsets must be int32")
    bounds = offsets.tolist()
    require(bounds[0] == 0 and bounds[-1] == tokens, "offsets run from 0 to the token count")
    require(all(0 < b - a <= longest for a, b in pairwise(bounds)), "a length is out of range")
    return bounds


def flash_blocks(version, call, seed):
    """Return the dense problems, and the functions that cut and join query-shaped tensors."""
    q, k, v = call.query, call.key, call.value
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "flash takes one half dtype")
    require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "heads are a multiple of 8, up to 256")
    require(version == "FA2" or call.dropout_p == 0, f"{version} has no dropout")
    require(q.dim() == (4 if call.cum_seq_q is None else 3), "wrong number of axes")
    check_aligned(q, k, v)
    if call.cum_seq_q is None:
        cut, join = (lambda x: [x.transpose(1, 2)]), (lambda parts: parts[0].transpose(1, 2))
        keys, values = cut(k), cut(v)
    else:
        cut, join = (
            partial(sequences, bounds=flash_bounds(call.cum_seq_q, len(q), call.max_q)),
            pack,
        )
        keys, values = (flash_keys(version, call, x) for x in (k, v))
    blocks = []
    for n, (query, key, value) in enumerate(zip(cut(q), keys, values, strict=True)):
        hidden = flash_hidden(version, call, query.shape[2], key.shape[2])
        options = {"hidden": hidden, "dropout": call.dropout_p, "seed": seed + n}
        blocks.append(Block(query, key, value, scale_of(call), **options))
    return blocks, cut, join


def flash_keys(version, call, x):
    if getattr(call, "block_table", None) is None:
        return sequences(x, flash_bounds(call.cum_seq_k, len(x), call.max_k))
    require(version != "FA4", "FA4 reads pages only on some chips")
    require(version != "FA2" or x.shape[1] % 256 == 0, "pages hold a multiple of 256 tokens")
    require((call.cum_seq_k is None) == (version == "FA3"), "only FA2 takes key offsets with pages")
    require(call.seqused_k.dtype == torch.int32, "seqused_k must be int32")
    require(call.seqused_k.max() <= call.max_k, "max_k is too small")
    return paged_sequences(x, call.block_table, call.seqused_k.tolist())


def misplaces_rows(call):
    """Say whether FlashAttention 2 splits the keys of packed sequences that it has not folded.

    The kernel that combines the splits finds a sequence's rows by a batch stride, which is zero
    for packed sequences. Only folding grouped heads into the queries makes the batch dense.
    """
    if getattr(call, "block_table", None) is None:
        return False
    (_, heads, head_dim), sides = call.query.shape, (call.window_size_left, call.window_size_right)
    unbounded = all(side is None or side < 0 for side in sides)  # one query drops `is_causal`
    if call.max_q == 1 and heads > call.key.shape[2] and unbounded:
        return False
    if call.num_splits:
        return call.num_splits > 1
    # Left to itself, it splits where there are several tiles of keys and the chip is not full.
    key_tile = 256 if head_dim <= 64 else 128 if head_dim <= 128 else 64
    query_tiles = len(call.block_table) * heads * -(-call.max_q // 64)
    return call.max_k > key_tile and query_tiles < 0.8 * 2 * MULTIPROCESSORS


def flash_forward(version, call):
    seed = draw_seed(call.dropout_p)
    blocks, _, join = flash_blocks(version, call, seed)
    outs, maxima, sums = zip(*(block.forward() for block in blocks), strict=True)
    out, lse = join(outs), (join(maxima) + join(sums).log()).mT  # [B, N, S], or [N, T]
    blind = lse.isnan()
    out = torch.empty_like(call.query).copy_(out.masked_fill(blind.mT[..., None], 0))
    if version == "FA2" and misplaces_rows(call):
        parts = out.clone().tensor_split(call.cum_seq_q[1:-1].tolist())
        out.fill_(torch.nan)
        for part in parts:
            out[: len(part)] = part
    lse = lse.masked_fill(blind, torch.inf if version == "FA2" else -torch.inf).contiguous()
    state = torch.tensor([seed, 0], dtype=torch.uint64)
    return out, lse, state, torch.zeros((), dtype=torch.uint64), out.new_empty(0)


def flash_backward(version, call):
    lse = call.logsumexp
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "the LSE is contiguous float32")
    require(lse.mT.shape == call.query.shape[:-1], "the LSE is [B, N, S] or [N, T]")
    require(call.grad_out.dtype == call.out.dtype == call.query.dtype, "dtypes differ")
    seed = call.rng_state.tolist()[0] if call.dropout_p else 0
    blocks, cut, join = flash_blocks(version, call, seed)
    parts = zip(blocks, cut(call.grad_out), cut(call.out), cut(lse.mT), strict=True)
    grads = zip(*(block.backward(*rest) for block, *rest in parts), strict=True)
    inputs = call.query, call.key, call.value
    return tuple(torch.empty_like(x).copy_(join(g)) for x, g in zip(inputs, grads, strict=True))


def efficient_block(call, seed):
    q, k, v, bias = call.query, call.key, call.value, call.attn_bias
    require(q.dtype in (*HALF, torch.float32) and q.dtype == k.dtype == v.dtype, "wrong dtype")
    require(q.shape[1] == k.shape[1], "no grouped heads before torch 2.14")
    require(q.shape[3] * q.element_size() % 16 == 0, "a head is a multiple of 16 bytes")
    check_aligned(q, k, v)
    sq, sk = q.shape[2], k.shape[2]
    if bias is not None:
        require(bias.shape == (*q.shape[:3], sk), "the bias is [B, N, Sq, Sk]")
        require(bias.dtype == q.dtype, "the bias has the query's dtype")
        check_aligned(bias)
        bias = (bias.float() * 1.4427).where(bias < -1e38, bias)  # it works in base 2
    hidden = torch.ones(sq, sk, dtype=torch.bool).triu(1) if call.is_causal else None
    options = {"hidden": hidden, "bias": bias, "dropout": call.dropout_p, "seed": seed}
    return Block(q, k, v, scale_of(call), **options)


def token_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def efficient_forward(call):
    seed = draw_seed(call.dropout_p)
    out, row_max, row_sum = efficient_block(call, seed).forward()
    blind = row_max == -torch.inf
    lse = (row_max + row_sum.log()).masked_fill(blind, 0)
    lse = F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    lse = lse if call.compute_log_sumexp else lse[..., :0]
    out = token_major(out.masked_fill(blind[..., None], 0))
    return out, lse.contiguous(), torch.tensor(seed), torch.tensor(0)


def efficient_backward(call):
    lse, (batch, heads, sq, _) = call.logsumexp, call.query.shape
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "the LSE is contiguous float32")
    require(lse.shape == (batch, heads, sq + -sq % 32), "the LSE is padded to a multiple of 32")
    require((lse[..., sq:] == torch.inf).all(), "the LSE is padded with +inf")
    require(call.out.transpose(1, 2).is_contiguous(), "out is stored as [B, S, N, D]")
    require(call.grad_out_.dtype == call.out.dtype == call.query.dtype, "dtypes differ")
    block = efficient_block(call, int(call.philox_seed) if call.dropout_p else 0)
    grads = block.backward(call.grad_out_, call.out, lse[..., :sq])
    return (*map(token_major, grads), None)
