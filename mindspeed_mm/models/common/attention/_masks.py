"""Convert the masks that users pass into the symbolic form that kernels take."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.block_sparse.table import refuse_planning
from mindspeed_mm.backends.host import host_values, note_reader
from mindspeed_mm.backends.mask import with_blocks
from mindspeed_mm.backends.padding import read_padding
from mindspeed_mm.parallel import Partition

from .argument_types import CumulativeLengths, Mask


class Scores(NamedTuple):
    """The shape of the scores of the full sequence and all heads."""

    batch: int
    heads: int
    queries: int
    keys: int


def describe_mask(mask: Any) -> str | None:
    """Refuse what is no mask at any length, and return what all ranks' masks have in common."""
    _check_kind(mask)
    if isinstance(mask, BlockMask):
        return f"a BlockMask of {list(mask.shape)}"
    return None if mask is None else f"{list(mask.shape)} {mask.dtype}"


def _check_kind(mask: Any) -> None:
    if mask is None or isinstance(mask, BlockMask):
        return
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"The mask is a {type(mask).__name__}. Pass one tensor that covers the full "
            "sequence, or a BlockMask, under ring attention too."
        )
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(
            f"The mask has the dtype {mask.dtype}, which is ambiguous. Pass booleans, True where "
            "a key is hidden (for transformers' attention_mask that is `attention_mask == 0`), "
            "or floats to add to the scores."
        )


def note_masks(layer: object, stage: str, mask: Any, cu_seqlens: Any) -> None:
    """Call it first in a layer's stage. The host reads the tensors once in each forward pass."""
    if not torch.compiler.is_compiling() and (mask is not None or cu_seqlens is not None):
        note_reader((id(layer), stage), mask, cu_seqlens)


def host_lengths(cu_seqlens: CumulativeLengths | None) -> tuple[int, ...] | None:
    """Return the borders as numbers. All layers that are given one tensor share one wait."""
    if not isinstance(cu_seqlens, Tensor):
        return None if cu_seqlens is None else tuple(cu_seqlens)
    values = None if cu_seqlens.is_floating_point() else host_values(cu_seqlens)
    return tuple((cu_seqlens if values is None else values).tolist())


def build_mask(
    mask: Mask | None,
    scores: Scores,
    like: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    cu_seqlens: CumulativeLengths | None = None,
) -> AttentionMask:
    """Combine everything that hides keys, and check it against the scores and the tokens `like`."""
    _check_kind(mask)
    reach = None if window is None else window - 1
    tensor = four_dimensional(mask, scores) if isinstance(mask, Tensor) else None
    bounds = checked_bounds(cu_seqlens, scores.queries, scores.keys)
    combined = AttentionMask(
        tensor=tensor,
        before=reach,
        after=0 if causal else reach,
        segments=None if bounds is None else (bounds, bounds),
    )
    if isinstance(mask, BlockMask):
        return _with_block_mask(combined, mask, scores, like)
    return read_padding(combined, scores.queries)


def _with_block_mask(
    symbolic: AttentionMask, mask: BlockMask, scores: Scores, like: Tensor
) -> AttentionMask:
    check_block_mask(mask, scores)
    refuse_planning(like)
    if mask.kv_indices.device != (device := like.device):
        raise ValueError(
            f"The BlockMask is on {mask.kv_indices.device}, but the tokens are on {device}. Build "
            f"it with device='{device}', along with any tensor that its mask_mod reads."
        )
    return with_blocks(symbolic, mask, scores.heads)


def check_block_mask(mask: BlockMask, scores: Scores) -> None:
    shape, (b, h, sq, sk) = list(mask.shape), scores
    if shape[2:] != [sq, sk] or shape[0] not in (1, b) or shape[1] not in (1, h):
        raise ValueError(
            f"The BlockMask has the shape {shape}, but the full sequence needs [{b} or 1, {h} or "
            f"1, {sq}, {sk}] (batch, heads, queries, keys). A mask is never sharded. If you use "
            "BlockMask.from_kv_blocks, give it seq_lengths."
        )


def has_rows(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() in (3, 4) and mask.shape[-2] > 1


def from_own_rows(mask: Mask | None, chunks: Partition) -> Mask | None:
    """Extend a mask over this rank's CP chunk to the full sequence. Any other is left as it is.

    The other chunks get copies, so this is only for ranks that read none but their own rows.
    """
    if not isinstance(mask, Tensor) or not has_rows(mask) or len(chunks) == 1:
        return mask
    is_chunk = all(size == mask.shape[-2] for size in chunks.sizes)
    return mask.tile(len(chunks), 1) if is_chunk else mask


def four_dimensional(mask: Tensor, scores: Scores) -> Tensor:
    """Check a mask tensor, and return it as [b or 1, h or 1, sq or 1, sk]."""
    _check_kind(mask)
    spread = mask[:, None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    fits = spread.dim() == 4 and all(
        size == full or size == 1 for size, full in zip(spread.shape, scores, strict=True)
    )
    if not fits or (mask.dim() < 4 and mask.shape[-1] != scores.keys):
        b, n, sq, sk = scores
        raise ValueError(
            f"The mask has the shape {list(mask.shape)}, but the full sequence has batch size "
            f"{b}, {n} heads, {sq} queries and {sk} keys. Pass [{b}, {sk}], [{b}, {sq}, {sk}] or "
            f"[{b}, {n}, {sq}, {sk}], where 4-D axes may be 1. A mask is never sharded."
        )
    return spread.expand(-1, -1, -1, scores.keys)


def checked_bounds(
    cu_seqlens: CumulativeLengths | None, queries: int, keys: int
) -> tuple[int, ...] | None:
    """Return the borders of packed documents, which must cover the full sequence."""
    bounds = host_lengths(cu_seqlens)
    if bounds is None:
        return None
    integers = bounds and all(isinstance(bound, int) for bound in bounds)
    rising = integers and all(a <= b for a, b in pairwise(bounds))
    if not rising or bounds[0] != 0 or not bounds[-1] == queries == keys:
        raise ValueError(
            f"cu_seqlens={list(bounds)} must be integers that rise from 0 to the length of the "
            f"full sequence, which has {queries} queries and {keys} keys. "
            "Documents of 7, 1 and 4 tokens are [0, 7, 8, 12]."
        )
    return bounds
