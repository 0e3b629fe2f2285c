"""Key padding under a band or segments, on the kernels that are fast without a mask tensor.

| The padding is                           | It becomes                                       |
|------------------------------------------|--------------------------------------------------|
| known, at the ends, of a few lengths     | calls on the real keys of each slice of samples  |
| anything else: holes, or never read      | one call, with the mask in extra head features   |

Both give padded queries what the mask tensor would: attention to the real keys in their reach.

Internal.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tiling import Strip, Tile, plan_strips, plan_tile
from .host import host_values
from .kernel import Case, Gradients, Kernel, Options, Result, Scores
from .mask import AttentionMask, Box, Padding, padding_of, without_tensor

Choice = Callable[[Case], Kernel | str]  # the fused kernel for a case, or why there is none

# Each slice of the batch costs about twenty small kernels. That is cheap for long sequences, whose
# batches have few slices.
_MOST_SLICES = 4

_FEATURE_STEP = 16  # the NPU multiplies in blocks of this many features
_HIDDEN_SCORE = -(2.0**20)  # far below any real score, yet float32 rounds it by less than 0.1
_HIDDEN_FEATURE = -(2.0**15)  # fits float16
_SCALES = 1e-3, 1e3  # for which the queries' features fit float16 too


def read_padding(mask: AttentionMask, sq: int) -> AttentionMask:
    """Note in a mask where each sample's real keys are. It waits once for each mask tensor."""
    if padding_of(mask, sq) is None:
        return mask
    assert mask.tensor is not None
    hidden = host_values(mask.tensor)
    if hidden is None or hidden.size == 0:
        return mask
    real = ~hidden[:, 0, 0]
    starts = real.argmax(1)
    stops = starts + real.sum(1)
    spans = tuple(zip(starts.tolist(), stops.tolist(), strict=True))
    has_holes = not all(row[a:b].all() for row, (a, b) in zip(real, spans, strict=True))
    return mask if has_holes else replace(mask, padding=Padding(spans))


def plan_padded(case: Case, scale: float, choose: Choice) -> tuple[Kernel, list[Strip]] | None:
    """Plan a call that has scores so that no kernel gets its padding. None if nothing is gained."""
    assert case.scores is not None
    mask, sq, sk, batch = case.scores
    padding = padding_of(mask, sq)
    if padding is None or (general := _unmasked_kernel(case, choose)) is None:
        return None
    symbolic = without_tensor(mask)
    unmasked = case._replace(has_mask_tensor=False, scores=Scores(symbolic, sq, sk, batch))
    slices = [(span, len(list(alike))) for span, alike in groupby(padding.spans or ())]
    if len(slices) == 1 and slices[0][0] == (0, sk):
        kernel = cast(Kernel, choose(unmasked))
        return kernel, plan_strips(kernel, symbolic, sq, sk, batch)
    if 0 < len(slices) <= _MOST_SLICES and mask.segments is None:
        return general, _plan_slices(general, Scores(symbolic, sq, sk, batch), slices)
    unmasked = unmasked._replace(head_dim=_widened(case.head_dim))
    if _unmasked_kernel(unmasked, choose) is None or not _SCALES[0] <= scale <= _SCALES[1]:
        return None
    kernel = WidenedKernel(cast(Kernel, choose(unmasked)))
    return kernel, plan_strips(kernel, mask, sq, sk, batch)


def _unmasked_kernel(case: Case, choose: Choice) -> Kernel | None:
    """Return the kernel that suits any lengths without a mask tensor, if a tensor would be slower.

    It would if it takes the call to another kernel, or has to be written out.
    """
    unmasked, masked = (
        choose(case._replace(has_mask_tensor=flag, scores=None)) for flag in (False, True)
    )
    if isinstance(unmasked, str) or (unmasked is masked and unmasked.broadcasts_masks):
        return None
    return unmasked


def _plan_slices(
    kernel: Kernel, scores: Scores, slices: list[tuple[tuple[int, int], int]]
) -> list[Strip]:
    """Plan each slice of samples on its own span of keys."""
    mask, sq, sk, batch = scores
    strips, first = [], 0
    for span, count in slices:
        samples = None if len(slices) == 1 else range(first, first + count)
        tile = Tile(Box(0, sq, 0, sk), mask, samples).part(Box(0, sq, *span))
        strips += plan_tile(kernel, tile, batch if samples is None else count)
        first += count
    return strips


def _widened(head_dim: int) -> int:
    return (head_dim // _FEATURE_STEP + 1) * _FEATURE_STEP


class WidenedKernel(Kernel):
    """Runs a kernel on wider heads, in which the scores carry the padding.

    The extra features are constant in queries, zero in real keys, and very negative in padded
    keys, whose probabilities are then exactly zero. A row that sees only padding averages values
    that were zeroed, and is known by its log-sum-exp.
    """

    marks_blind_rows = True
    has_derivative = False  # it would meet the log-sum-exp of such rows, where exp may overflow

    def __init__(self, inner: Kernel) -> None:
        self.inner, self.name, self.pack_limits = inner, inner.name, inner.pack_limits

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        return self.inner.takes(without_tensor(mask), sq, sk, batch)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        inputs = _widen_inputs(q, k, v, mask, options.scale)
        out, lse, state = self.inner.forward(*inputs, without_tensor(mask), options)
        lse = lse.masked_fill(lse < _HIDDEN_SCORE / 2, -torch.inf)
        return Result(out[..., : q.shape[3]].contiguous(), lse, state)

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
        inputs = _widen_inputs(q, k, v, mask, options.scale)
        result = Result(_widen(result.out), result.lse, result.state)
        grads = self.inner.backward(_widen(grad), *inputs, without_tensor(mask), options, result)
        dq, dk, dv = (x[..., : q.shape[3]] for x in grads)
        return dq, dk, dv


def _widen(x: Tensor, value: float = 0.0) -> Tensor:
    return F.pad(x, (0, _widened(x.shape[3]) - x.shape[3]), value=value)


def _widen_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    assert mask.tensor is not None
    head_dim, hidden = q.shape[3], mask.tensor.permute(3, 0, 1, 2)  # [Sk, B|1, 1, 1]
    extra = _widened(head_dim) - head_dim
    k, v = (_widen(x).masked_fill_(hidden, 0) for x in (k, v))
    k[..., head_dim:].masked_fill_(hidden, _HIDDEN_FEATURE)
    return _widen(q, _HIDDEN_SCORE / (_HIDDEN_FEATURE * extra * scale)), k, v
