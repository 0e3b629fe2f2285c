"""Fixed sinusoidal position tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._grids import axis, check_width, over_grid, sincos, sincos_plane


def _host_axes(
    sizes: Sequence[int], scales: Sequence[float], bases: Sequence[int] | None, count: int
) -> list[Tensor]:
    spans = [None] * count if bases is None else bases
    if not len(sizes) == len(scales) == len(spans) == count:
        raise ValueError(
            f"grid_size={sizes}, interpolation_scale={scales} and base_size={bases} must each "
            f"have one entry for each of the {count} axes."
        )
    return [axis(*each, torch.float64, "cpu") for each in zip(sizes, scales, spans, strict=True)]


def _after_extra_tokens(table: Tensor, cls_token: bool, extra_tokens: int) -> np.ndarray:
    if cls_token != (extra_tokens > 0):
        raise ValueError(
            f"cls_token={cls_token} and extra_tokens={extra_tokens} disagree. For leading rows of "
            "zeros, pass both cls_token=True and their number. Otherwise pass neither."
        )
    return np.pad(table.numpy(), ((extra_tokens, 0), (0, 0)))


def get_1d_sincos_pos_embed(
    embed_dim: int,
    grid_size: int,
    cls_token: bool = False,
    extra_tokens: int = 0,
    interpolation_scale: float = 1.0,
    base_size: int | None = None,
) -> np.ndarray:
    """Return the float64 table `[extra_tokens + grid_size, embed_dim]`: sines, then cosines.

    Args:
        embed_dim: the number of features, which must be even.
        grid_size: the number of positions.
        cls_token: whether the table begins with `extra_tokens` rows of zeros.
        extra_tokens: their number.
        interpolation_scale: divides the positions.
        base_size: multiplies the positions by `base_size / grid_size`.
    """
    check_width("embed_dim", embed_dim, 2)
    line = axis(grid_size, interpolation_scale, base_size, torch.float64, "cpu")
    return _after_extra_tokens(sincos(line, embed_dim), cls_token, extra_tokens)


def get_2d_sincos_pos_embed(
    embed_dim: int,
    grid_size: int | Sequence[int],
    cls_token: bool = False,
    extra_tokens: int = 0,
    interpolation_scale: Sequence[float] = (1.0, 1.0),
    base_size: Sequence[int] | None = None,
) -> np.ndarray:
    """Return the float64 table `[extra_tokens + rows * columns, embed_dim]` in row-major order.

    The first half of the features is the 1D table of the column, and the second that of the row.

    Args:
        embed_dim: the number of features, a multiple of 4.
        grid_size: `(rows, columns)`. One number means a square.
        cls_token: whether the table begins with `extra_tokens` rows of zeros.
        extra_tokens: their number.
        interpolation_scale: divides the positions of each axis.
        base_size: multiplies the positions of each axis by `base_size / grid_size`.
    """
    check_width("embed_dim", embed_dim, 4)
    sizes = (grid_size,) * 2 if isinstance(grid_size, int) else grid_size
    rows, columns = _host_axes(sizes, interpolation_scale, base_size, 2)
    return _after_extra_tokens(sincos_plane(rows, columns, embed_dim), cls_token, extra_tokens)


def get_3d_sincos_pos_embed(
    embed_dim: int,
    grid_size: Sequence[int],
    cls_token: bool = False,
    extra_tokens: int = 0,
    interpolation_scale: Sequence[float] = (1.0, 1.0, 1.0),
    base_size: Sequence[int] | None = None,
) -> np.ndarray:
    """Return the float64 table `[extra_tokens + rows * columns * frames, embed_dim]`.

    As in MindSpeed-MM, **the frame varies fastest**, and the row slowest. The thirds of the
    features are the 1D tables of the column, the row and the frame.

    Args:
        embed_dim: the number of features, a multiple of 6.
        grid_size: `(frames, rows, columns)`.
        cls_token: whether the table begins with `extra_tokens` rows of zeros.
        extra_tokens: their number.
        interpolation_scale: divides the positions of each axis.
        base_size: multiplies the positions of each axis by `base_size / grid_size`.
    """
    check_width("embed_dim", embed_dim, 6)
    lines = _host_axes(grid_size, interpolation_scale, base_size, 3)
    row, column, frame = over_grid([sincos(lines[i], embed_dim // 3) for i in (1, 2, 0)])
    return _after_extra_tokens(torch.cat([column, row, frame], -1), cls_token, extra_tokens)


class PositionEmbedding2D(nn.Module):
    """Makes the table of `get_2d_sincos_pos_embed` on the device. It has no state dict.

    Args:
        dim: the number of features, a multiple of 4.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_width("dim", dim, 4)
        self.dim = dim

    def forward(
        self, x: Tensor, h: int, w: int, scale: float = 1.0, base_size: int | None = None
    ) -> Tensor:
        """Return `[1, h * w, dim]`.

        Args:
            x: gives the table its dtype and its device.
            h: the number of rows.
            w: the number of columns.
            scale: divides the positions.
            base_size: stretches each axis to span this many positions.
        """
        rows, columns = (axis(int(n), scale, base_size, x.dtype, x.device) for n in (h, w))
        return sincos_plane(rows, columns, self.dim)[None].to(x.dtype)


class PositionEmbedding(ParallelLayer):
    """Looks positions up in the table of `get_2d_sincos_pos_embed`.

    The state dict has the frozen parameter `pos_embed` of `[side * side, hidden_size]`.

    Args:
        max_num_patch_per_side: the side of the square grid.
        hidden_size: the number of features, a multiple of 4.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        max_num_patch_per_side: int,
        hidden_size: int,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.max_num_patch_per_side, self.hidden_size = max_num_patch_per_side, hidden_size
        shape = (max_num_patch_per_side**2, hidden_size)
        table = torch.empty(shape, dtype=self.parallel.params_dtype)
        self.pos_embed = nn.Parameter(table, requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fill the table."""
        table = get_2d_sincos_pos_embed(self.hidden_size, self.max_num_patch_per_side)
        self.pos_embed.detach().copy_(torch.from_numpy(table).to(self.pos_embed.dtype))

    def forward(self, position_ids: Tensor) -> Tensor:
        """Map ids of any shape, each `row * side + column`, to `[..., hidden_size]`."""
        return self.pos_embed[position_ids]
