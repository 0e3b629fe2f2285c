"""Attention masks that stay symbolic until a kernel needs a tensor. Internal."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from .block_sparse.evaluation import hidden_scores
from .block_sparse.pattern import BlockPattern
from .block_sparse.regridding import valid_everywhere
from .block_sparse.table import FULL, HIDDEN, table_of
from .block_sparse.variants import limited

Segments = tuple[tuple[int, ...], tuple[int, ...]]


class Box(NamedTuple):
    """Queries `top` to `bottom` and keys `left` to `right` of the scores, ends excluded."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left


class Padding(NamedTuple):
    """Says that a mask's tensor is key padding which should not reach the kernel.

    Attributes:
        spans: the start and the stop of the real keys in each of the tensor's samples, if the
            host knows them and they have no holes.
    """

    spans: tuple[tuple[int, int], ...] | None = None


@dataclass(frozen=True)
class AttentionMask:
    """Which keys each query sees. A key is visible only if every part of the mask allows it.

    The band and the segments stay symbolic, so they take no `sq x sk` memory. The band lets query
    `i` see key `j` if `i + d - before <= j <= i + d + after`, with `d = sk - sq`. So it is aligned
    with the last key, and `AttentionMask(after=0)` is causal.

    Args:
        tensor: `[b or 1, h or 1, sq or 1, sk]`. In a boolean tensor, True hides a key. A
            floating-point tensor is added to the scores.
        before: How many earlier keys a query sees. It may be negative. None means all.
        after: How many later keys a query sees. It may be negative. None means all.
        segments: For packed sequences, the cumulative bounds of the queries and those of the keys.
            Both start with 0, as in `((0, 3, 8), (0, 3, 8))`, and hold for all samples. A query
            sees only the keys of its own segment. The band still counts global positions.
        padding: Internal. What the package has found out about `tensor`. Leave it out.
        blocks: Internal. The `BlockMask` that a layer was given, in place of all other parts.
    """

    tensor: Tensor | None = None
    before: int | None = None
    after: int | None = None
    segments: Segments | None = None
    padding: Padding | None = field(default=None, kw_only=True, compare=False, repr=False)
    blocks: BlockPattern | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.tensor is not None:
            _check_tensor(self.tensor)
        if self.segments is not None:
            _check_segments(*self.segments)

    def heads(self, heads: range) -> "AttentionMask":
        """Return the mask of the query heads in this range. Only a tensor can differ by head."""
        if self.blocks is not None:
            return AttentionMask(blocks=self.blocks.of_heads(heads))
        if self.tensor is None or self.tensor.shape[1] == 1:
            return self
        tensor = self.tensor[:, heads.start : heads.stop : heads.step]
        return AttentionMask(tensor, self.before, self.after, self.segments)

    def block(self, rows: range, columns: range, sq: int, sk: int) -> "AttentionMask | None":
        """Return the mask of one block of the scores, for `block_forward`.

        A band or segments that hide nothing in the block are left out. The result is None if they
        hide all of the block, or if the block is empty.

        Args:
            rows: The consecutive queries of the block.
            columns: The consecutive keys of the block.
            sq: The number of queries in the full sequence.
            sk: The number of keys in the full sequence.
        """
        for part, length in ((rows, sq), (columns, sk)):
            if part and (part.step != 1 or part.start < 0 or part.stop > length):
                raise ValueError(f"A block takes consecutive positions below {length}, not {part}.")
        return crop(self, Box(rows.start, rows.stop, columns.start, columns.stop), sq, sk)

    def visible(self, sq: int, sk: int) -> int:
        """Count the scores of one head and sample that the band and the segments leave visible.

        The mask's tensor is not read.

        Args:
            sq: The number of queries.
            sk: The number of keys.
        """
        if self.blocks is not None:
            return self.blocks.visible()
        low, high = _diagonals(self, sq, sk)
        boxes = visible_boxes(self, sq, sk)
        return sum(_count_up_to(high, box) - _count_up_to(low - 1, box) for box in boxes)


def _check_tensor(tensor: Tensor) -> None:
    if tensor.dim() != 4:
        raise ValueError(
            f"A mask tensor is [B|1, N|1, Sq|1, Sk], but its shape is {list(tensor.shape)}. "
            "Key padding [B, Sk] goes in as mask[:, None, None]."
        )
    if tensor.dtype != torch.bool and not tensor.is_floating_point():
        raise TypeError(
            f"A mask is boolean (True hides a key) or floating (added to the scores), not "
            f"{tensor.dtype}. If 1 marks the keys to keep, pass `mask == 0`."
        )


def _check_segments(queries: tuple[int, ...], keys: tuple[int, ...]) -> None:
    rising = all(a <= b for bounds in (queries, keys) for a, b in pairwise(bounds))
    if len(queries) != len(keys) or not queries or queries[0] or keys[0] or not rising:
        raise ValueError(
            "Segments are two equally long tuples of bounds that start at 0 and never fall, such "
            f"as (0, 3, 4, 8) for lengths 3, 1 and 4, but they are {queries} and {keys}."
        )


def check_fits(mask: AttentionMask, batch: int, heads: int, sq: int, sk: int) -> None:
    """Raise unless the mask describes scores of this shape."""
    if mask.tensor is not None:
        b, n, rows, columns = mask.tensor.shape
        if columns != sk or any(x != 1 and x != y for x, y in ((b, batch), (n, heads), (rows, sq))):
            raise ValueError(
                f"The mask has shape {list(mask.tensor.shape)}, but these scores need "
                f"[{batch} or 1, {heads} or 1, {sq} or 1, {sk}] (batch, heads, queries, keys)."
            )
    if mask.segments is not None and (mask.segments[0][-1] != sq or mask.segments[1][-1] != sk):
        raise ValueError(
            f"The segments end at query {mask.segments[0][-1]} and key {mask.segments[1][-1]}, but "
            f"there are {sq} queries and {sk} keys. Give padding a segment of its own."
        )


def with_blocks(symbolic: AttentionMask, block_mask: BlockMask, heads: int) -> AttentionMask:
    """Return the mask that hides what a band and segments hide, and what a block mask does."""
    if not has_band(symbolic) and symbolic.segments is None:
        blocks = BlockPattern.of(table_of(block_mask), block_mask.mask_mod, heads, block_mask)
    else:
        find_spans = partial(_spans, symbolic, *block_mask.seq_lengths)
        blocks = BlockPattern.of(*limited(block_mask, symbolic, find_spans), heads)
    return AttentionMask(blocks=blocks)


def _spans(mask: AttentionMask, sq: int, sk: int) -> NDArray[Any]:
    """Return [2, Sq]: the start and the stop of the keys that the band and the segments show."""
    (low, high), rows = _diagonals(mask, sq, sk), np.arange(sq)
    queries, keys = map(np.array, mask.segments or ((0, sq), (0, sk)))
    after = queries.searchsorted(rows, "right")
    return np.stack([rows + low, rows + high + 1]).clip(keys[after - 1], keys[after])


def has_tensor(mask: AttentionMask) -> bool:
    """Say whether a kernel for this mask may be given a tensor that hides whole rows."""
    return mask.tensor is not None or mask.blocks is not None


def tensors_of(mask: AttentionMask) -> list[Tensor | None]:
    """Return the caller's tensors that a call with this mask reads."""
    return [mask.tensor] if mask.blocks is None else [*mask.blocks.captures.tensors]


def has_band(mask: AttentionMask) -> bool:
    return mask.before is not None or mask.after is not None


def without_tensor(mask: AttentionMask) -> AttentionMask:
    return AttentionMask(None, mask.before, mask.after, mask.segments)


def saved_for_backward(mask: AttentionMask) -> Tensor | None:
    """Return the tensor for `save_for_backward`, unless only inference mode can change it."""
    tensor = mask.tensor
    frozen = tensor is not None and not torch.compiler.is_compiling() and tensor.is_inference()
    return None if frozen else tensor


def restored(mask: AttentionMask, saved: Tensor | None, box: Box | None = None) -> AttentionMask:
    """Return the mask, or that of a block, with the tensor that autograd has handed back.

    A saved-tensor hook may have kept a copy, and then autograd does not check the original.
    """
    if mask.tensor is None or saved is None:
        return mask
    return replace(mask, tensor=saved if box is None else _block_of(saved, box))


def padding_of(mask: AttentionMask, sq: int) -> Padding | None:
    """Say whether the tensor is key padding under a band or segments, or a block of such a mask.

    A single query is decoding, where one row of a tensor is the cheapest mask.
    """
    tensor = mask.tensor
    if tensor is None or tensor.dtype != torch.bool:
        return None
    if mask.padding is not None:
        return mask.padding
    symbolic = has_band(mask) or mask.segments is not None
    by_key_only = tensor.shape[1] == 1 and tensor.shape[2] == 1
    return Padding() if symbolic and by_key_only and sq > 1 else None


def is_top_left_causal(mask: AttentionMask, sq: int, sk: int) -> bool:
    """Say whether the band is j <= i, which is what `is_causal` means to most kernels."""
    return mask.before is None and mask.after is not None and sk + mask.after == sq


def _diagonals(mask: AttentionMask, sq: int, sk: int) -> tuple[int, int]:
    """Return the least and the greatest j - i inside the band."""
    low = -sq if mask.before is None else sk - sq - mask.before
    high = sk if mask.after is None else sk - sq + mask.after
    return low, high


def _count_up_to(diagonal: int, box: Box) -> int:
    """Count the entries of the box with j - i <= diagonal."""
    width = box.right - box.left

    def staircase(steps: int) -> int:  # 1 + 2 + ..., with no term above the width
        rising = min(max(steps, 0), width)
        return rising * (rising + 1) // 2 + max(steps - width, 0) * width

    shift = diagonal - box.left
    return staircase(box.bottom + shift) - staircase(box.top + shift)


def visible_boxes(mask: AttentionMask, sq: int, sk: int) -> list[Box]:
    """Return the tightest box around what each segment sees. Its every row sees some key."""
    low, high = _diagonals(mask, sq, sk)
    queries, keys = mask.segments or ((0, sq), (0, sk))
    boxes = []
    for index in range(len(queries) - 1):
        left, right = keys[index], keys[index + 1]
        top, bottom = max(queries[index], left - high), min(queries[index + 1], right - low)
        if top < bottom and left < right and low <= high:
            boxes.append(Box(top, bottom, max(left, top + low), min(right, bottom + high)))
    return boxes


def crop(mask: AttentionMask, box: Box, sq: int, sk: int) -> AttentionMask | None:
    """`AttentionMask.block` for bounds that may be symbolic under torch.compile."""
    top, bottom, left, right = box
    height, width = bottom - top, right - left
    if height <= 0 or width <= 0:
        return None
    if mask.blocks is not None:
        blocks = mask.blocks.cropped(*box)
        if blocks.is_all(HIDDEN):
            return None
        return AttentionMask() if blocks.is_all(FULL) else AttentionMask(blocks=blocks)
    low, high = _diagonals(mask, sq, sk)
    corner = right - bottom  # the diagonal that the block's own band is measured from
    before = corner - low if low > left - (bottom - 1) else None
    after = high - corner if high < right - 1 - top else None
    tensor = None if mask.tensor is None else _block_of(mask.tensor, box)
    segments = None if mask.segments is None else _crop_segments(mask.segments, box)
    padding = padding_of(mask, sq)
    if padding is not None and padding.spans is not None:
        spans = [[min(max(end, left), right) - left for end in span] for span in padding.spans]
        padding = Padding(tuple((a, b) if a < b else (0, 0) for a, b in spans))
    cropped = AttentionMask(tensor, before, after, segments, padding=padding)
    return cropped if visible_boxes(cropped, height, width) else None


def _block_of(tensor: Tensor, box: Box) -> Tensor:
    tensor = tensor[..., box.left : box.right]
    return tensor if tensor.shape[2] == 1 else tensor[:, :, box.top : box.bottom]


def _crop_segments(segments: Segments, box: Box) -> Segments | None:
    queries = (min(max(bound, box.top), box.bottom) - box.top for bound in segments[0])
    keys = (min(max(bound, box.left), box.right) - box.left for bound in segments[1])
    corners = list(zip(queries, keys, strict=True))
    kept = [corners[0], *(end for start, end in pairwise(corners) if start != end)]
    if len(kept) == 2:
        return None
    return tuple(query for query, _ in kept), tuple(key for _, key in kept)


def fold(mask: AttentionMask, sq: int, sk: int, device: torch.device) -> Tensor | None:
    """Return all parts of the mask as one tensor, which is Sq x Sk if any part is symbolic."""
    if not has_band(mask) and mask.segments is None:
        return mask.tensor
    low, high = _diagonals(mask, sq, sk)
    i, j = torch.arange(sq, device=device)[:, None], torch.arange(sk, device=device)
    hidden = (j < i + low) | (j > i + high)
    if mask.segments is not None:
        queries, keys = (torch.tensor(bounds, device=device) for bounds in mask.segments)
        hidden |= torch.bucketize(i, queries, right=True) != torch.bucketize(j, keys, right=True)
    if mask.tensor is None:
        return hidden[None, None]
    if mask.tensor.dtype == torch.bool:
        return hidden | mask.tensor
    return torch.where(hidden, -torch.inf, mask.tensor)


def written_out(blocks: BlockPattern, batch: int) -> Tensor:
    """Return a block mask as one tensor, which is Sq x Sk."""
    keys = torch.arange(blocks.columns.start, blocks.columns.stop, device=blocks.table.device)
    if not (batch and blocks.heads and blocks.rows and blocks.columns):
        return keys.new_zeros((1, 1, 1, len(keys)), dtype=torch.bool)
    mask_mod = valid_everywhere(blocks.mask_mod, blocks.table)
    return hidden_scores(mask_mod, range(batch), blocks.heads, blocks.rows, keys)


def hidden_keys(tensor: Tensor) -> Tensor:
    """Return where a boolean or additive mask hides a key outright."""
    return tensor if tensor.dtype == torch.bool else tensor == -torch.inf


def may_have_blind_rows(mask: AttentionMask, sq: int, sk: int) -> bool:
    """Say whether some query may see no key, without reading the mask's tensor."""
    if has_tensor(mask) or torch.compiler.is_compiling():  # where it would add guards
        return True
    return sum([box.bottom - box.top for box in visible_boxes(mask, sq, sk)]) < sq


def blind_rows(mask: AttentionMask, sq: int, sk: int) -> Tensor:
    """Return [Sq|1, B|1, N|1], True where a query sees no key. The mask must have a tensor."""
    assert mask.tensor is not None
    device = mask.tensor.device
    causal = mask.segments is None and is_top_left_causal(mask, sq, sk)
    tensor = mask.tensor if causal else fold(mask, sq, sk, device)
    assert tensor is not None
    hidden = hidden_keys(tensor)
    blind = hidden.all(-1)
    if causal:
        first_visible = hidden.to(torch.uint8).argmin(-1)
        blind = blind | (first_visible > torch.arange(sq, device=device))
    return blind.permute(2, 0, 1)
