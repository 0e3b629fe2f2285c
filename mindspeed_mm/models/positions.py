"""A learned position for each patch of an image, at any size of image. Internal."""

from __future__ import annotations

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


class LearnedGrid:
    """The patches that a table of positions was learned for, in row-major order."""

    def __init__(self, image_size: int | tuple[int, int], patch_size: tuple[int, ...]) -> None:
        self.image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.patch_size = patch_size
        self.rows, self.columns = self.grid_of(*self.image_size)
        self.count = self.rows * self.columns

    def grid_of(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = height // self.patch_size[0], width // self.patch_size[1]
        if min(rows, columns) < 1:
            raise ValueError(
                f"An image of {height} x {width} holds no patch of {self.patch_size}. Enlarge it."
            )
        return rows, columns

    def fit(self, table: Tensor, images: Tensor, interpolate: bool) -> Tensor:
        """Return a position, out of `table` [count, d], for each patch of `images` [b, c, h, w]."""
        height, width = images.shape[-2:]
        grid = self.grid_of(height, width)
        if grid == (self.rows, self.columns):
            return table
        if not interpolate:
            raise ValueError(
                f"The images are {height} x {width}, but the positions were learned for "
                f"{self.image_size[0]} x {self.image_size[1]}. Resize them, or pass "
                "interpolate_pos_encoding=True."
            )
        learned = rearrange(table, "(h w) d -> 1 d h w", h=self.rows)
        return rearrange(F.interpolate(learned, grid, mode="bicubic"), "1 d h w -> (h w) d")
