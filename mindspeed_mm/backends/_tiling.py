"""Compute a mask that a kernel lacks as tiles that it takes. What the mask hides is skipped.

| The mask has                          | It is split into                                    |
|---------------------------------------|-----------------------------------------------------|
| rows or columns that are all hidden   | the box around the rest                             |
| segments                              | the largest packs that the kernel takes, or singles |
| a band, and more rows than columns    | slices of rows between the band's corners           |
| a causal edge that misses the corner  | a full rectangle and a triangle, merged by their LSE |
| anything else                         | strips of rows, each with a small mask written out  |
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .kernel import SILENT_LSE, Gradients, Kernel, Options, Result, at_least_float32
from .mask import (
    AttentionMask,
    Box,
    blind_rows,
    crop,
    fold,
    has_band,
    may_have_blind_rows,
    visible_boxes,
)
from .profiling import profiler_range


@dataclass(frozen=True)  # torch 2.9 cannot compile the properties of a NamedTuple
class Tile:
    """A block of the scores, and its own mask."""

    box: Box
    mask: AttentionMask
    samples: range | None = None  # all by default; otherwise the mask has no tensor
    # The mask is written out only while the tile is computed, so that those never add up.
    write_out: bool = False

    @property
    def size(self) -> tuple[int, int]:
        top, bottom, left, right = self.box
        return bottom - top, right - left

    @property
    def has_tensor(self) -> bool:
        """Whether the caller's mask reaches the kernel as a tensor, which may hide whole rows."""
        return self.mask.tensor is not None

    @property
    def may_have_blind_rows(self) -> bool:
        return self.has_tensor or may_have_blind_rows(self.mask, *self.size)

    @property
    def gathers(self) -> bool:
        """Whether `keys` is a copy, which needs a contiguous tensor."""
        return False

    def is_whole(self, sq: int, sk: int) -> bool:
        return self.samples is None and _covers(self.box, sq, sk)

    def part(self, box: Box) -> "Tile | None":
        """Return what lies in a box of the tile's own coordinates, unless all of it is hidden."""
        mask = crop(self.mask, box, *self.size)
        if mask is None:
            return None
        top, left = self.box.top, self.box.left
        moved = Box(top + box.top, top + box.bottom, left + box.left, left + box.right)
        return Tile(moved, mask, self.samples)

    def rows(self, x: Tensor) -> Tensor:
        """Return the tile's view of a tensor that has an entry for each query and sample."""
        return self._of_samples(x[self.box.top : self.box.bottom])

    def keys(self, x: Tensor) -> Tensor:
        """Return the tile's view of a tensor that has an entry for each key and sample."""
        return self._of_samples(x[self.box.left : self.box.right])

    def add_to_keys(self, total: Tensor, term: Tensor) -> None:
        self.keys(total).add_(term)

    def _of_samples(self, x: Tensor) -> Tensor:
        return x if self.samples is None else x[:, self.samples.start : self.samples.stop]

    def masked(self, mask: AttentionMask) -> "Tile":
        return Tile(self.box, mask, self.samples)

    def kernel_mask(self, device: torch.device) -> AttentionMask:
        return AttentionMask(fold(self.mask, *self.size, device)) if self.write_out else self.mask


# Tiles of the same rows. No two strips share a row of a sample.
Strip = list[Tile]


def plan_strips(kernel: Kernel, mask: AttentionMask, sq: int, sk: int, batch: int) -> list[Strip]:
    """Cover the visible scores, of which there are some rows and columns, with tiles."""
    full = Tile(Box(0, sq, 0, sk), mask)
    if mask.blocks is not None or kernel.takes(mask, sq, sk, batch):
        return [[full]]
    return plan_tile(kernel, full.part(full.box), batch)


def plan_tile(kernel: Kernel, tile: Tile | None, batch: int) -> list[Strip]:
    """Split a tile of `batch` samples into tiles that the kernel takes."""
    if tile is None:
        return []
    mask, (sq, sk) = tile.mask, tile.size
    if kernel.takes(mask, sq, sk, batch):
        return [[tile]]
    boxes = visible_boxes(mask, sq, sk)
    extent = Box(boxes[0].top, boxes[-1].bottom, boxes[0].left, boxes[-1].right)
    if not _covers(extent, sq, sk):
        boxes = [extent]
    elif mask.segments is not None:
        return _split_segments(kernel, tile, boxes, batch)
    elif sq > sk and has_band(mask):
        row = _row_at_a_corner(mask, sq, sk)
        boxes = [Box(0, row, 0, sk), Box(row, sq, 0, sk)]
    elif strip := _rectangle_and_triangle(kernel, tile, batch):
        return [strip]
    elif sq <= kernel.strip_rows:
        return [[Tile(tile.box, mask, tile.samples, write_out=True)]]
    else:
        boxes = [Box(0, sq // 2, 0, sk), Box(sq // 2, sq, 0, sk)]
    return [strip for box in boxes for strip in plan_tile(kernel, tile.part(box), batch)]


def _split_segments(kernel: Kernel, tile: Tile, boxes: list[Box], batch: int) -> list[Strip]:
    """Plan the segments whose visible boxes these are, in time linear in their number."""
    mask = tile.mask
    unsegmented = tile.masked(AttentionMask(mask.tensor, mask.before, mask.after))
    strips = []
    for pack in _packs(kernel, boxes, batch, has_band(mask)):
        packed = _packed(unsegmented, pack)
        if len(pack) > 1 and kernel.takes(packed.mask, *packed.size, batch):
            strips.append([packed])
        else:
            strips += [s for box in pack for s in plan_tile(kernel, unsegmented.part(box), batch)]
    return strips


def _packs(kernel: Kernel, boxes: list[Box], batch: int, banded: bool) -> list[list[Box]]:
    """Group boxes that touch, within the kernel's limits. Only square ones can share a band."""
    most_boxes, most_tokens = (limit // batch for limit in kernel.pack_limits)
    packs = [boxes[:1]]
    for last, box in pairwise(boxes):
        first = packs[-1][0]
        if (
            (last.bottom, last.right) == (box.top, box.left)
            and not (banded and any(rows != keys for rows, keys in (last.size, box.size)))
            and len(packs[-1]) < most_boxes
            and max(box.bottom - first.top, box.right - first.left) <= most_tokens
        ):
            packs[-1].append(box)
        else:
            packs.append([box])
    return packs


def _packed(tile: Tile, pack: list[Box]) -> Tile:
    """Return the part of a tile that has these boxes as its segments."""
    top, left = pack[0].top, pack[0].left
    part = tile.part(Box(top, pack[-1].bottom, left, pack[-1].right))
    assert part is not None
    segments = (0, *[box.bottom - top for box in pack]), (0, *[box.right - left for box in pack])
    return part.masked(AttentionMask(part.mask.tensor, part.mask.before, part.mask.after, segments))


def _row_at_a_corner(mask: AttentionMask, sq: int, sk: int) -> int:
    """Return the row of a tall tile where the band passes the last key, or else the first."""
    return sq - mask.after if mask.after else sq - sk + (mask.before or 0)


def _rectangle_and_triangle(kernel: Kernel, tile: Tile, batch: int) -> Strip:
    """Split off the keys that a causal tile shows to all rows, if the kernel takes both parts."""
    sq, sk = tile.size
    if tile.mask.before is not None or tile.mask.after is None:
        return []
    edge = sk - sq + tile.mask.after
    parts = [tile.part(Box(0, sq, 0, edge)), tile.part(Box(0, sq, edge, sk))]
    taken = [p for p in parts if p is not None and kernel.takes(p.mask, *p.size, batch)]
    return taken if len(taken) == 2 else []


def _covers(box: Box, sq: int, sk: int) -> bool:
    return box.top == 0 and box.bottom == sq and box.left == 0 and box.right == sk


def only_tile(strips: list[Strip], sq: int, sk: int) -> Tile | None:
    """Return the tile of a plan that is one call on the full tensors."""
    return strips[0][0] if len(strips) == 1 and strips[0][0].is_whole(sq, sk) else None


def _for_tiles(strips: list[Strip], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    gathers = any(tile.gathers for strip in strips for tile in strip)
    return (k.contiguous(), v.contiguous()) if gathers else (k, v)


def merge_blocks(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, b_may_be_blind: bool = True
) -> tuple[Tensor, Tensor]:
    """Combine two results of `block_forward`, for the same queries over different keys.

    It returns the output and the log-sum-exp over both sets of keys, in at least float32. They can
    be merged again.

    Args:
        out_a: `[sq, b, h, e]`, the output over the first set of keys.
        lse_a: `[sq, b, h]`, its log-sum-exp. It is -inf where a query sees no key.
        out_b: The output over the second set of keys.
        lse_b: Its log-sum-exp.
        b_may_be_blind: Whether some query may see no key of the second set. False saves three
            kernel launches.
    """
    dtype = at_least_float32(out_a.dtype)
    lse_a, lse_b = lse_a.to(dtype), lse_b.to(dtype)
    gap, lse = lse_b - lse_a, torch.logaddexp(lse_a, lse_b)
    if b_may_be_blind:  # where both are, the gap is NaN, and on an NPU so may be the sum
        blind = lse_b == -torch.inf
        gap, lse = gap.masked_fill_(blind, -torch.inf), torch.where(blind, lse_a, lse)
    return torch.lerp(out_a.to(dtype), out_b.to(dtype), gap.sigmoid()[..., None]), lse


def _forward_tile(
    kernel: Kernel, tile: Tile, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Result:
    mask = tile.kernel_mask(q.device)
    with profiler_range(kernel.name):
        out, lse, state = kernel.forward(tile.rows(q), tile.keys(k), tile.keys(v), mask, options)
    if tile.has_tensor and not kernel.marks_blind_rows:
        lse = lse.masked_fill(blind_rows(mask, *tile.size), -torch.inf)
    return Result(out, lse, state if options.dropout else None)


def tiled_forward(
    kernel: Kernel, strips: list[Strip], q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Result:
    """Run the plan. The log-sum-exp is -inf in blind rows, and the state has an entry per tile."""
    if (tile := only_tile(strips, q.shape[0], k.shape[0])) is not None:
        result = _forward_tile(kernel, tile, q, k, v, options)
        return Result(result.out, result.lse, [result.state])
    out = q.new_zeros(q.shape)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=at_least_float32(q.dtype))
    states, (k, v) = [], _for_tiles(strips, k, v)
    for strip in strips:
        results = [_forward_tile(kernel, tile, q, k, v, options) for tile in strip]
        merged = results[0].out, results[0].lse
        for tile, result in zip(strip[1:], results[1:], strict=True):
            blind = tile.may_have_blind_rows
            merged = merge_blocks(*merged, result.out, result.lse, b_may_be_blind=blind)
        for full, part in zip((out, lse), merged, strict=True):
            strip[0].rows(full).copy_(part)
        states += [result.state for result in results]
    return Result(out, lse, states)


def tiled_backward(
    kernel: Kernel,
    strips: list[Strip],
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    options: Options,
    result: Result,
) -> Gradients:
    """Return the gradients of q, k and v. `result` may be merged over more keys than these."""
    q, (k, v) = inputs[0], _for_tiles(strips, *inputs[1:])
    wide = at_least_float32(q.dtype)
    grad, out, lse = grad.to(q.dtype), result.out.to(q.dtype), result.lse.to(wide)
    tiles = [tile for strip in strips for tile in strip]
    if any(tile.may_have_blind_rows for tile in tiles):
        lse = torch.where(lse == -torch.inf, SILENT_LSE, lse)
    states: list[Any] = result.state or [None] * len(tiles)

    def of_tile(tile: Tile, state: Any) -> Gradients:
        tensors = tile.rows(grad), tile.rows(q), tile.keys(k), tile.keys(v)
        final = Result(tile.rows(out), tile.rows(lse), state)
        with profiler_range(f"{kernel.name}_backward"):
            return kernel.backward(*tensors, tile.kernel_mask(q.device), options, final)

    if only_tile(strips, q.shape[0], k.shape[0]) is not None:
        return of_tile(tiles[0], states[0])
    # Only a sum of several terms needs the wide dtype.
    shares_rows = len(tiles) > len(strips)
    shares_keys = any(
        a.samples == b.samples and b.box.left < a.box.right for a, b in pairwise(tiles)
    )
    dq = q.new_zeros(q.shape, dtype=wide if shares_rows else q.dtype)
    dk, dv = (x.new_zeros(x.shape, dtype=wide if shares_keys else x.dtype) for x in (k, v))
    for tile, state in zip(tiles, states, strict=True):
        query_term, key_term, value_term = of_tile(tile, state)
        tile.rows(dq).add_(query_term)
        tile.add_to_keys(dk, key_term)
        tile.add_to_keys(dv, value_term)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
