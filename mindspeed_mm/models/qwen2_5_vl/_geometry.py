"""The windows in which the tower attends, computed on the host."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unset_fake_temporarily
from mindspeed_mm.models.common.patch_grids import Grid, coordinates, frame_borders, patches_by_cell


class Windows(NamedTuple):
    """The order in which the tower takes its input, so that each window is a run of patches."""

    cells: Tensor  # [cells]: which of the processor's cells comes at each place
    coordinates: Tensor  # [patches, 2]: the row and column of each patch, in that order
    window_borders: list[int]
    frame_borders: list[int]


@unset_fake_temporarily()
def sort_into_windows(grids: Sequence[Grid], merge: int, side: int) -> Windows:
    """Cut each frame into squares of `side` cells. Those at the far edges may be smaller."""
    cells, places, window_sizes, done = [], [], [], 0
    for frames, rows, columns in grids:
        down, across = rows // merge, columns // merge
        row, column = coordinates(down, across).unbind(1)
        window, order = (row // side * across + column // side).sort(stable=True)
        for _ in range(frames):
            cells.append(order + done)
            done += len(order)
        places += [patches_by_cell(rows, columns, merge)[order].flatten(0, 1)] * frames
        sizes = window.unique_consecutive(return_counts=True)[1] * merge**2
        window_sizes += sizes.tolist() * frames
    window_borders = [0, *accumulate(window_sizes)]
    return Windows(torch.cat(cells), torch.cat(places), window_borders, frame_borders(grids))
