"""Where Qwen-Image puts its tokens on the three axes of RoPE: frame, row, column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Grid = tuple[int, ...]  # the frames, rows and columns of one image's tokens


def read_grids(img_shapes: Any, tokens: int) -> list[Grid]:
    """Return the grids of one sample's images, from any form that diffusers' pipelines pass."""
    samples = img_shapes if isinstance(img_shapes, list) else [img_shapes]
    by_sample = [[each] if _is_grid(each) else each for each in samples]
    if not by_sample or not all(_is_list_of_grids(grids) for grids in by_sample):
        raise ValueError(
            f"img_shapes={img_shapes!r} must hold for each sample the (frames, rows, columns) of "
            "its tokens, or a list of those for several images."
        )
    first, *others = ([tuple(grid) for grid in grids] for grids in by_sample)
    if different := [grids for grids in others if grids != first]:
        raise ValueError(
            f"img_shapes has {first} for one sample and {different[0]} for another, but a batch "
            "shares its positions. Batch images of one size."
        )
    if (count := sum(map(math.prod, first))) != tokens:
        raise ValueError(
            f"img_shapes={first} makes {count} tokens, but hidden_states has {tokens}. Count the "
            "rows and columns in tokens, of 2 x 2 latents each."
        )
    return first


def _is_grid(value: Any) -> bool:
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    return is_triple and all(isinstance(size, int) and size > 0 for size in value)


def _is_list_of_grids(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_grid, value))


def image_positions(grids: Sequence[Grid], layered: bool, device: torch.device) -> Tensor:
    """Return [s, 3]. Each image is centred on row 0 and column 0, one frame after the last one.

    Args:
        layered: whether the last image is the one to take apart, which lies at frame -1.
    """
    positions = []
    for index, (frames, *sides) in enumerate(grids):
        first = -1 if layered and index == len(grids) - 1 else index
        spans = [(first, first + frames), *((side // 2 - side, side // 2) for side in sides)]
        axes = torch.meshgrid([torch.arange(*span, device=device) for span in spans], indexing="ij")
        positions.append(torch.stack(axes, -1).flatten(0, -2))
    return torch.cat(positions)


def text_positions(
    grids: Sequence[Grid], layered: bool, tokens: int, device: torch.device
) -> Tensor:
    """Return [t, 3]. The text lies on the diagonal, beyond all images."""
    start = max(side // 2 for _, *sides in grids for side in sides)
    start = max(start, len(grids) - 1) if layered else start
    return torch.arange(start, start + tokens, device=device)[:, None].expand(-1, 3)
