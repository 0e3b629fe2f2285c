"""Compiled `flex_attention` on the CPU, after Inductor's Triton templates.

Unlike the uncompiled function, they visit only the listed blocks, and call the `mask_mod` only in
the partial ones. Backward finds its blocks in the transposed lists.
"""

from unittest.mock import patch

import torch
from torch.nn.attention.flex_attention import AuxOutput, create_mask

from mindspeed_mm.backends.cuda import _flex
from tests.block_masks import blocks_of, by_token

from .common import HALF, Call, require

TILE = 128  # the largest that the default configurations have


def install(stack, calls):
    def flex_attention(query, key, value, **options):
        calls.append(
            call := Call(op="flex_attention", query=query, key=key, value=value, **options)
        )
        return attend(call)

    stack.enter_context(patch.object(_flex, "has_triton", lambda: True))
    stack.enter_context(patch.object(_flex, "compiled_flex", lambda: flex_attention))


def visible_of(mask, batch, heads):
    (sq, sk), size = mask.seq_lengths, mask.BLOCK_SIZE
    rows, columns = -(-sq // size[0]), -(-sk // size[1])
    require(size[0] % TILE == 0 and size[1] % TILE == 0, f"the tiles do not divide {size}")
    require(mask.shape[0] in (1, batch) and mask.shape[1] in (1, heads), f"it is {mask.shape}")
    kinds = []
    for prefix in ("", "full_"):
        lists = [getattr(mask, f"{prefix}{side}_{name}") for side in ("kv", "q") for name in LISTS]
        if lists[0] is None:
            kinds.append(torch.zeros_like(kinds[0]))
            continue
        require(all(x.dtype == torch.int32 and x.is_contiguous() for x in lists), "lists are int32")
        kinds.append(blocks_of(*lists[:2], columns))
        require(kinds[-1].equal(blocks_of(*lists[2:], rows).mT), "backward has other blocks")
    require(sum(kinds).max() <= 1, "a block is listed twice")
    partial, full = (by_token(blocks.bool(), size, sq, sk) for blocks in kinds)
    return full | (partial & create_mask(mask.mask_mod, batch, heads, sq, sk, "cpu"))


LISTS = "num_blocks", "indices"


def attend(call):
    q, k, v = call.query, call.key, call.value
    (batch, heads, sq, head_dim), sk = q.shape, k.shape[2]
    require(q.dtype in (*HALF, torch.float32) and q.dtype == k.dtype == v.dtype, "wrong dtype")
    require(q.numel() and k.numel() and head_dim >= 16, "heads are at least 16 wide")
    require(call.enable_gqa or heads == k.shape[1], "grouped heads must be declared")
    require(call.block_mask.seq_lengths == (sq, sk), "the mask is for other lengths")
    require(call.return_aux.lse, "only the log-sum-exp is modelled")
    k, v = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    visible = visible_of(call.block_mask, batch, heads)
    blind = ~visible.any(3, keepdim=True)
    scores = (q.double() @ k.mT * call.scale).masked_fill(~visible & ~blind, -torch.inf)
    out = (scores.softmax(3) @ v).masked_fill(blind, 0)
    lse = scores.logsumexp(3).masked_fill(blind[..., 0], -torch.inf)
    return out.to(q.dtype), AuxOutput(lse=lse.float())
