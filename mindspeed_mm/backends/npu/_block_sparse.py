"""Attention under a block mask on `npu_block_sparse_attention`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_mm.backends.block_sparse.pattern import BlockPattern
from mindspeed_mm.backends.block_sparse.table import FULL, PARTIAL
from mindspeed_mm.backends.kernel import (
    HALF_DTYPES,
    SILENT_LSE,
    Case,
    Gradients,
    Kernel,
    Options,
    Result,
    block_pattern,
    repeat_heads,
    sum_over_groups,
)
from mindspeed_mm.backends.mask import AttentionMask

_KEY_BLOCK = 128
_QUERY_STEP = 16  # some chips need query blocks that are multiples of this
_HEAD_DIM = 128  # forward also takes 64, but backward does not
_LAYOUT = "BNSD"


class _Selection(NamedTuple):
    """The operator's mask. Its page leaves open what rows and keys without a block get.

    Attributes:
        blocks: [B, N, query blocks, key blocks]. Blind rows see the first block here.
        blind: [B, N, Sq, 1], True for those rows, if there are any.
        unseen: [B, N, Sk, 1], True for keys that no query sees, if there are any.
    """

    blocks: Tensor
    blind: Tensor | None
    unseen: Tensor | None


class BlockSparseKernel(Kernel):
    """Takes block masks in which every block is full or hidden."""

    name = "npu_block_sparse_attention"
    takes_blocks = True
    has_derivative = False

    def suits(self, case: Case) -> bool:
        pattern = block_pattern(case)
        if pattern is None or case.has_dropout or case.dtype not in HALF_DTYPES:
            return False
        if case.head_dim != _HEAD_DIM or not hasattr(torch.ops.npu, f"{self.name}_backward"):
            return False
        if torch.are_deterministic_algorithms_enabled():  # which its backward does not promise
            return False
        return pattern.remembered(self.name, lambda: not (_kinds(pattern) == PARTIAL).any())

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        assert mask.blocks is not None
        blocks, blind, _ = _select(mask.blocks, q, k)
        out, lse = torch.ops.npu.npu_block_sparse_attention(
            *map(_to_kernel, (q, k, v)),
            blocks,
            _block_shape(mask.blocks),
            q_input_layout=_LAYOUT,
            kv_input_layout=_LAYOUT,
            num_key_value_heads=k.shape[2],
            scale_value=options.scale,
            inner_precise=0,  # the softmax in float32
            softmax_lse_flag=1,
        )
        out, lse = _filled(out, blind, 0), _filled(lse, blind, -torch.inf)
        return Result(_from_kernel(out), _from_kernel(lse)[..., 0])

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        options: Options,
        result: Result,
    ) -> Gradients:
        assert mask.blocks is not None
        blocks, blind, unseen = _select(mask.blocks, q, k)
        # Some releases of CANN have no backward for grouped heads.
        keys, values = (repeat_heads(x, q.shape[2]) for x in (k, v))
        dq, dk, dv = torch.ops.npu.npu_block_sparse_attention_backward(
            *map(_to_kernel, (grad, q, keys, values, result.out)),
            _filled(_to_kernel(result.lse[..., None]), blind, SILENT_LSE),
            blocks,
            _block_shape(mask.blocks),
            *(None, None, _LAYOUT, _LAYOUT),  # all samples have their full length
            q.shape[2],
            options.scale,
        )
        dk, dv = (_from_kernel(_filled(x, unseen, 0)) for x in (dk, dv))
        return _from_kernel(dq), sum_over_groups(dk, k.shape[2]), sum_over_groups(dv, k.shape[2])


def _block_shape(pattern: BlockPattern) -> tuple[int, int]:
    height = pattern.table.block_size[0]
    return _KEY_BLOCK if height % _QUERY_STEP else height, _KEY_BLOCK


def _kinds(pattern: BlockPattern) -> NDArray[Any]:
    return pattern.in_blocks_of(_block_shape(pattern)).kinds


def _select(pattern: BlockPattern, q: Tensor, k: Tensor) -> _Selection:
    (sq, batch, heads, _), sk = q.shape, k.shape[0]

    def by_token(flags: Any, size: int, length: int) -> Tensor | None:
        tokens = flags.repeat(size, 2)[:, :, :length, None]
        return pattern.table.on_device(tokens) if flags.any() else None

    def build() -> _Selection:
        kinds = _kinds(pattern)
        seen = np.broadcast_to(kinds == FULL, (batch, heads, *kinds.shape[2:])).copy()
        blind, unseen = ~seen.any(3), ~seen.any(2)
        seen[..., 0] |= blind
        height, width = _block_shape(pattern)
        blocks = pattern.table.on_device(seen.view(np.int8))
        return _Selection(blocks, by_token(blind, height, sq), by_token(unseen, width, sk))

    return pattern.remembered((_Selection, batch, heads), build)


def _filled(x: Tensor, where: Tensor | None, value: float) -> Tensor:
    return x if where is None else x.masked_fill(where, value)


def _to_kernel(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0, 3).contiguous()


def _from_kernel(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3)


BLOCK_SPARSE = BlockSparseKernel()
