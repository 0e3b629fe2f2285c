"""Where each patch falls on the grid of learned positions, computed on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unset_fake_temporarily
from mindspeed_mm.models.common.patch_grids import Grid, coordinates, patches_by_cell


class Places(NamedTuple):
    """Of all patches, in the processor's order."""

    coordinates: Tensor  # [patches, 2]: the row and column in the image
    neighbours: Tensor  # [patches, 4]: the learned positions around the patch
    shares: Tensor  # [patches, 4]: how much each of those counts


@unset_fake_temporarily()
def place_patches(grids: Sequence[Grid], merge: int, side: int, dtype: torch.dtype) -> Places:
    """Stretch each frame over `side` x `side` positions, corner to corner, for bilinear reading."""
    is_far = coordinates(2, 2).bool()  # [4, 2]: whether a neighbour is below, and to the right
    by_frame = []
    for frames, rows, columns in grids:
        own = patches_by_cell(rows, columns, merge).flatten(0, 1)
        steps = own.new_tensor([rows - 1, columns - 1]).clamp(min=1)
        # In whole numbers, so that a patch on a learned position is exactly there.
        stretched = own[:, None] * (side - 1)
        near, beyond = stretched // steps, (stretched % steps).to(dtype) / steps
        row, column = (near + is_far).clamp(max=side - 1).unbind(-1)
        shares = torch.where(is_far, beyond, 1 - beyond).prod(-1)
        by_frame += [(own, row * side + column, shares)] * frames
    return Places(*(torch.cat(each) for each in zip(*by_frame, strict=True)))
