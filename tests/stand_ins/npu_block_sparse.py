"""`npu_block_sparse_attention` on the CPU, after its page and that of CANN's backward."""

import torch

from tests.block_masks import by_token

from .common import HALF, Block, register, require


def install(library, calls):
    register(library, "npu_block_sparse_attention", forward, "CPU", calls)
    register(library, "npu_block_sparse_attention_backward", backward, "CPU", calls)


def problem(call, head_dims):
    """Return the dense problem, and [B, N, Sq, Sk], True where a key is visible."""
    q, k, v, blocks = call.query, call.key, call.value, call.block_sparse_mask
    require(call.q_input_layout == call.kv_input_layout == "BNSD", "only BNSD is modelled")
    require(call.actual_seq_lengths is call.actual_seq_lengths_kv is None, "nor are lengths")
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "it takes one half dtype")
    require(all(x.is_contiguous() for x in (q, k, v, blocks)), "inputs are contiguous")
    (batch, heads, sq, head_dim), sk, (height, width) = q.shape, k.shape[2], call.block_shape
    require(q.numel() and k.numel() and head_dim in head_dims, f"heads are {head_dims} wide")
    require(call.num_key_value_heads == k.shape[1], "num_key_value_heads is wrong")
    require(height % 16 == 0, "query blocks are multiples of 16")
    require(height > 0 and width > 0 and width % 128 == 0, "key blocks are multiples of 128")
    require(blocks.dtype == torch.int8 and set(blocks.unique().tolist()) <= {0, 1}, "int8 flags")
    require(blocks.shape == (batch, heads, -(-sq // height), -(-sk // width)), "no broadcasting")
    require(blocks.any(3).all(), "the page does not say what a row without blocks gets")
    visible = by_token(blocks.bool(), call.block_shape, sq, sk)
    return Block(q, k, v, call.scale_value, hidden=~visible), visible


def forward(call):
    modes = (0,) if call.query.dtype == torch.bfloat16 else (0, 1)
    require(call.inner_precise in modes, f"inner_precise is in {modes}")
    out, row_max, row_sum = problem(call, (64, 128))[0].forward()
    lse = (row_max + row_sum.log())[..., None]
    return out, lse if call.softmax_lse_flag else torch.full_like(lse, torch.nan)


def backward(call):
    block, visible = problem(call, (128,))
    grad, out, lse = call.d_out, call.attention_out, call.softmax_lse
    require(all(x.is_contiguous() for x in (grad, out, lse)), "inputs are contiguous")
    require(call.key.shape[1] == call.query.shape[1], "backward has no grouped heads")
    require(grad.dtype == out.dtype == call.query.dtype, "dtypes differ")
    require(lse.dtype == torch.float32 and lse.shape == (*out.shape[:3], 1), "lse is [B, N, S, 1]")
    dq, dk, dv = block.backward(grad, out, lse[..., 0])
    unseen = ~visible.any(2)[..., None]
    return dq, dk.masked_fill(unseen, torch.nan), dv.masked_fill(unseen, torch.nan)  # not written
