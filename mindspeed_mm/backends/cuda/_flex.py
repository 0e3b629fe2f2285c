"""Attention under a block mask on torch's compiled `flex_attention`."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from mindspeed_mm.backends.block_sparse.pattern import BlockPattern
from mindspeed_mm.backends.block_sparse.regridding import valid_everywhere
from mindspeed_mm.backends.block_sparse.table import BlockTable, MaskMod
from mindspeed_mm.backends.kernel import Case, Gradients, Kernel, Options, Result
from mindspeed_mm.backends.mask import AttentionMask
from mindspeed_mm.backends.torch_internals import allowing_recompilation

_BLOCK_SIZE = 128, 128  # every tile of the Triton kernels divides it
_HEAD_DIMS = range(16, 257)
_MOST_GRAPHS = 256  # each kind of mask, dtype and head count has its own; torch would allow 8


class FlexKernel(Kernel):
    name = "cuda_flex"
    takes_blocks = True

    def suits(self, case: Case) -> bool:
        return case.head_dim in _HEAD_DIMS and not case.has_dropout and has_triton()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        assert mask.blocks is not None
        block_mask = flex_mask(mask.blocks)
        with allowing_recompilation(_MOST_GRAPHS):
            out, statistics = compiled_flex()(
                *(x.permute(1, 2, 0, 3) for x in (q, k, v)),
                block_mask=block_mask,
                scale=options.scale,
                enable_gqa=q.shape[2] != k.shape[2],
                return_aux=AuxRequest(lse=True),
            )
        return Result(out.permute(2, 0, 1, 3), statistics.lse.permute(2, 0, 1))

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
        """Repeat forward, since flex has no public backward that takes a merged result.

        The merged output is the sum of the blocks' outputs, each times its share of the softmax.
        """
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            out, lse, _ = self.forward(inputs[0], inputs[1], inputs[2], mask, options)
        grad_out = grad * (lse - result.lse).exp()[..., None]
        grad_lse = (grad_out * (out.to(lse.dtype) - result.out)).sum(3)
        dq, dk, dv = torch.autograd.grad((out, lse), inputs, (grad_out.to(out.dtype), grad_lse))
        return dq, dk, dv


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def compiled_flex() -> Callable[..., Any]:
    """Uncompiled, it would hold all scores. With `fullgraph`, it raises rather than do that."""

    # torch limits the graphs of each function, so ours must not count as the user's.
    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return flex_attention(q, k, v, **options)

    return torch.compile(attend, fullgraph=True)


def flex_mask(pattern: BlockPattern) -> BlockMask:
    """Return a mask of just this part, whose heads and tokens are counted from its corner."""
    source, table, mask_mod = pattern.source, pattern.table, pattern.mask_mod
    lengths = len(pattern.rows), len(pattern.columns)
    if (
        source is not None
        and source.q_indices is not None  # which backward needs
        and source.shape[1] in (1, len(pattern.heads))
        and (lengths, table.block_size) == (table.lengths, _BLOCK_SIZE)
    ):
        mask = copy.copy(source)
        mask.mask_mod = _from_corner(mask_mod, pattern)
        return mask

    def build() -> tuple[BlockTable, bool]:
        blocks = pattern.in_blocks_of(_BLOCK_SIZE)
        kinds = blocks.kinds
        return BlockTable(kinds, _BLOCK_SIZE, lengths, table.device), blocks.mod_suffices(kinds)

    part, mod_suffices = pattern.remembered(FlexKernel.name, build)
    mask_mod = mask_mod if mod_suffices else valid_everywhere(mask_mod, table)
    return part.as_block_mask(_from_corner(mask_mod, pattern))


def _from_corner(mask_mod: MaskMod, pattern: BlockPattern) -> MaskMod:
    corner, table = (pattern.heads.start, pattern.rows.start, pattern.columns.start), pattern.table
    if not any(corner):
        return mask_mod
    # As tensors, so that all parts share one compiled kernel.
    first_head, top, left = table.remembered(corner, lambda: [table.on_device(n) for n in corner])

    def shifted(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask_mod(sample, head + first_head, query + top, key + left)

    return shifted
