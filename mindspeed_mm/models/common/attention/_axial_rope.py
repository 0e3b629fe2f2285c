"""RoPE from a cosine table with a sine table for each axis of a video."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_mm import backends


class AxialRope:
    """Rotates one slice of a head for each axis. Within a slice, the two halves pair up."""

    same_for_all_heads = True

    def __init__(self, widths: list[int]) -> None:
        self._widths = widths

    def apply_rotary_pos_emb(self, tokens: Tensor, freqs: Tensor) -> Tensor:
        parts = zip(*[x.split(self._widths, -1) for x in (tokens, *freqs.split(1, 2))], strict=True)
        return torch.cat([backends.rotate(x, cos, sin, False) for x, cos, sin in parts], -1)


def read_tables(tables: Sequence[Tensor], head_dim: int) -> tuple[AxialRope, Tensor]:
    """Return the rope for `(cos, sin, cos, sin, ...)`, and one table of `[s, b or 1, 2, e]`."""
    shapes = [list(table.shape) for table in tables]
    cosines = shapes[::2]
    fits = cosines == shapes[1::2] and all(
        len(shape) == 4 and shape[:3] == [*shapes[0][:2], 1] for shape in cosines
    )
    if not fits or sum(shape[3] for shape in cosines) != head_dim:
        raise ValueError(
            f"video_rotary_emb has the shapes {shapes}. Pass a cosine and a sine table for each "
            f"axis in turn, each [s/cp, b or 1, 1, width], whose widths sum to head_dim={head_dim}."
        )
    table = torch.cat([torch.cat(list(tables[first::2]), 3) for first in (0, 1)], 2)
    return AxialRope([shape[3] for shape in cosines]), table
