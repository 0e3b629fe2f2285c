"""What an attention kernel offers to the code above it. Internal."""

import sys
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .block_sparse.pattern import BlockPattern
from .mask import AttentionMask, has_band, is_top_left_causal

KERNEL_LAYOUTS = ("sbh", "bsnd", "bnsd", "tnd")
"""The layouts that the NPU's attention kernel can use internally. Other devices ignore them."""

HALF_DTYPES = (torch.float16, torch.bfloat16)

# A log-sum-exp that turns every probability of its row into zero in a backward kernel.
SILENT_LSE = 1e30

Gradients = tuple[Tensor, Tensor, Tensor]


class Scores(NamedTuple):
    """The mask and the sizes of one call."""

    mask: AttentionMask
    sq: int
    sk: int
    batch: int


class Case(NamedTuple):
    """All that the choice of a kernel depends on.

    `scores` differ between ranks. They may decide between two fused kernels, but never whether
    there is one, so that a forbidden fallback raises on every rank.
    """

    device: torch.device | str
    dtype: torch.dtype
    num_heads: int
    head_dim: int
    has_mask_tensor: bool
    has_dropout: bool
    scores: Scores | None = None


def block_pattern(case: Case) -> BlockPattern | None:
    """Return the block mask of a call that has any scores."""
    if case.scores is None or case.scores.mask.blocks is None:
        return None
    return case.scores.mask.blocks if all((*case.scores[1:], case.num_heads)) else None


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    layout: str = "sbh"
    needs_lse: bool = True  # if not, a kernel may skip it, and `Result.lse` is then arbitrary
    sinks: Tensor | None = None  # [N], only for the `forward` of a kernel that takes them


class Result(NamedTuple):
    out: Tensor  # [Sq, B, N, D]
    lse: Tensor  # [Sq, B, N], at least float32; arbitrary where a mask tensor hides a whole row
    state: Any = None  # what backward needs to repeat the dropout


class Kernel(ABC):
    """One vendor's attention operator, on non-empty [S, B, N, D] tensors of any strides."""

    name: str
    # The most query rows for which a mask that the kernel lacks may be written out as a tensor.
    strip_rows: int = 0
    # The most packed sequences, and the most tokens in them, over all samples of one call.
    pack_limits: tuple[int, int] = (sys.maxsize, sys.maxsize)
    # Whether a mask tensor with one row for all queries is read as it is, and not written out.
    broadcasts_masks: bool = True
    # Whether `Result.lse` is -inf where a mask tensor hides a whole row.
    marks_blind_rows: bool = False
    # Whether autograd may differentiate `forward`. If not, `backward` is always called.
    has_derivative: bool = True
    # Whether one call computes a block mask. Its `Result.lse` is then -inf in blind rows.
    takes_blocks: bool = False
    # Whether `forward` takes sinks, and autograd reaches them.
    takes_sinks: bool = False

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        """Say whether one call computes this mask. By default: any tensor, top-left causal."""
        return mask.segments is None and (not has_band(mask) or is_top_left_causal(mask, sq, sk))

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        """Attend. Autograd reaches q, k and v through `out`, which is zero in blind rows."""

    @abstractmethod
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
        """Return this block's term of the gradients, given the finite result over all keys."""


def is_packed_window(mask: AttentionMask, sq: int, sk: int) -> bool:
    """Say whether the symbolic parts suit kernels with a sliding window and packed sequences.

    Those measure the window from each sequence's own last key, and leave rows without a key
    undefined. FlashAttention 2 also caps a window at Sk, which is wrong once Sq exceeds it.
    """
    if has_band(mask) and (sq > sk or (mask.before or 0) < 0 or (mask.after or 0) < 0):
        return False
    if mask.segments is None:
        return True
    queries, keys = mask.segments
    filled = all(a < b for bounds in mask.segments for a, b in pairwise(bounds))
    return filled and (not has_band(mask) or queries == keys)


def packed_bounds(bounds: tuple[int, ...], batch: int) -> tuple[int, ...]:
    """Return the bounds of all segments when the samples are laid end to end."""
    return (0, *(sample * bounds[-1] + end for sample in range(batch) for end in bounds[1:]))


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def additive(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask as numbers to add. A finite one stays finite in a narrower dtype."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.dtype == torch.bool:
        zeros = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
        return zeros.masked_fill_(tensor, -torch.inf)
    return clamp_finite(tensor, torch.finfo(dtype).max).to(dtype)


def clamp_finite(tensor: Tensor, limit: float) -> Tensor:
    """Limit the size of a mask's entries, except for the -inf that hides a key."""
    if limit >= torch.finfo(tensor.dtype).max:
        return tensor
    return torch.where(tensor == -torch.inf, tensor, tensor.clamp(-limit, limit))


def sum_over_groups(grad: Tensor, kv_heads: int) -> Tensor:
    """Turn a gradient for repeated keys or values, [S, B, N, D], into one with `kv_heads` heads."""
    return grad if grad.shape[2] == kv_heads else grad.unflatten(2, (kv_heads, -1)).sum(3)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads its own copy of the keys or values."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)
