"""Where each patch lies in its image, computed on the host.

A grid is the (frames, rows, columns) of one image or video, in patches. The processor lists each
frame's patches cell by cell; a cell is the square of patches that becomes one token.

Internal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from einops import rearrange
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unset_fake_temporarily

Grid = Sequence[int]


@unset_fake_temporarily()  # grids decide shapes, so they keep their values in a plan
def read_grids(grid_thw: Tensor | None, merge: int, name: str) -> list[Grid]:
    grids = [] if grid_thw is None else grid_thw.tolist()
    for frames, rows, columns in grids:
        if min(frames, rows, columns) < 1 or rows % merge or columns % merge:
            raise ValueError(
                f"{name} holds {[frames, rows, columns]}, but frames, rows and columns must be "
                f"positive, the last two multiples of {merge}. Use the model's own processor."
            )
    return grids


def coordinates(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(size, device="cpu") for size in sizes))


def patches_by_cell(rows: int, columns: int, merge: int) -> Tensor:
    """Return the (row, column) of a frame's patches as the processor lists them, [cells, m², 2]."""
    sizes = {"r": rows // merge, "i": merge, "j": merge}
    return rearrange(coordinates(rows, columns), "(r i c j) x -> (r c) (i j) x", **sizes)


def frame_borders(grids: Sequence[Grid]) -> list[int]:
    """Return where each frame starts among all patches, and where the last one ends."""
    sizes = (rows * columns for frames, rows, columns in grids for _ in range(frames))
    return list(accumulate(sizes, initial=0))


def cell_offsets(grid: Grid, merge: int, frame_step: float | Tensor = 1) -> Tensor:
    """Return the (time, row, column) of each token of an image or video, [3, tokens]."""
    frame, row, column = coordinates(grid[0], grid[1] // merge, grid[2] // merge).unbind(1)
    return torch.stack(((frame * frame_step).long(), row, column))


def row_positions(kinds: Sequence[int], offsets: Mapping[int, Iterator[Tensor]]) -> Tensor:
    """Return the M-RoPE positions of one prompt, [3, tokens].

    Text advances all three axes together. Whatever follows an image starts past its largest one.

    Args:
        kinds: 0 for each text token; otherwise a key of `offsets`.
        offsets: the `cell_offsets` of the images or videos that are still to come.
    """
    pieces, index, start = [torch.empty(3, 0, dtype=torch.long, device="cpu")], 0, 0
    while index < len(kinds):
        kind = kinds[index]
        run = next((i for i in range(index, len(kinds)) if kinds[i] != kind), len(kinds)) - index
        piece = next(offsets[kind], None) if kind else torch.arange(run, device="cpu").expand(3, -1)
        if piece is None or piece.shape[1] > run:
            raise ValueError(
                f"The prompt has {run} image or video tokens in a row from token {index}, but the "
                f"next grid makes {0 if piece is None else piece.shape[1]}. Use the model's own "
                "processor, and do not truncate its result."
            )
        pieces.append(piece + start)
        index, start = index + piece.shape[1], start + int(piece.max()) + 1
    return torch.cat(pieces, 1)


def check_patches(patches: Tensor, grids: Sequence[Grid]) -> None:
    count = sum(math.prod(grid) for grid in grids)
    if not grids or len(patches) != count:
        raise ValueError(
            f"There are {len(patches)} patches, but the grids {list(grids)} make {count}. Pass "
            "the pixel values and the grid_thw of one call of the processor."
        )
