"""The rotary positions of Open-Sora-Plan 1.5."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mindspeed_mm import backends

from ._grids import angles, check_width, over_grid

__all__ = ["PositionGetter3D", "RoPE3D", "apply_rotary_emb"]


class PositionGetter3D:
    """Gives each patch of a video its frame, its row and its column.

    Args:
        max_t: the largest number of frames. Only `explicit_uniform_rope` needs the three limits.
        max_h: the largest number of rows.
        max_w: the largest number of columns.
        explicit_uniform_rope: whether training moves the video to a random place within the limits.
            The place is drawn from torch's default CPU generator, so all ranks draw the same.
        atten_layout: "BSH" for coordinates of `[b, s]`, or "SBH" for `[s, b]`.
    """

    def __init__(
        self,
        max_t: int | None,
        max_h: int | None,
        max_w: int | None,
        explicit_uniform_rope: bool = False,
        atten_layout: str = "BSH",
    ) -> None:
        if atten_layout not in ("BSH", "SBH"):
            raise ValueError(f"atten_layout={atten_layout!r} must be 'BSH' or 'SBH'.")
        self.max_t, self.max_h, self.max_w = max_t, max_h, max_w
        self.explicit_uniform_rope, self.atten_layout = explicit_uniform_rope, atten_layout

    def __call__(
        self,
        b: int | Tensor,
        t: int | Tensor,
        h: int | Tensor,
        w: int | Tensor,
        device: torch.device | str,
        training: bool = True,
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...], tuple[int, ...]]:
        """Return each axis' coordinates from 0, each axis' start, and each axis' end.

        Args:
            b: the batch size. Each size is a number, or a tensor on the host.
            t: the number of frames of patches.
            h: the number of rows.
            w: the number of columns.
            device: the device of the coordinates.
            training: without it, every axis starts at 0.
        """
        grid = (int(t), int(h), int(w))
        starts = self._draw(grid) if self.explicit_uniform_rope and training else (0, 0, 0)
        columns = over_grid([torch.arange(size, device=device)[:, None] for size in grid])
        columns = [column.expand(-1, int(b)) for column in columns]
        coordinates = tuple(x if self.atten_layout == "SBH" else x.T for x in columns)
        return coordinates, starts, tuple(map(sum, zip(starts, grid, strict=True)))

    def _draw(self, grid: Sequence[int]) -> tuple[int, ...]:
        limits = (self.max_t, self.max_h, self.max_w)
        room = [(limit or 0) - size for limit, size in zip(limits, grid, strict=True)]
        if min(room) < 0:
            raise ValueError(
                f"explicit_uniform_rope cannot place a grid of {grid} within {limits}. "
                "Raise max_t, max_h or max_w."
            )
        return tuple(int(torch.randint(spare + 1, (), device="cpu")) for spare in room)


class RoPE3D(nn.Module):
    """Makes the tables for `apply_rotary_emb`. It has no state dict.

    Frames take 2/8 of a head, and rows and columns 3/8 each. Features pair within their axis, the
    first half with the second.

    Args:
        freq: the base of the frequencies.
        F0: must be 1.
        interpolation_scale_thw: divides the positions of each axis.
    """

    def __init__(
        self,
        freq: float = 10000.0,
        F0: float = 1.0,
        interpolation_scale_thw: Sequence[float] = (1, 1, 1),
    ) -> None:
        super().__init__()
        if F0 != 1:
            raise ValueError(f"F0={F0} is not offered. Scale with interpolation_scale_thw instead.")
        if len(interpolation_scale_thw) != 3 or min(freq, *interpolation_scale_thw) <= 0:
            raise ValueError(
                f"interpolation_scale_thw={interpolation_scale_thw} must be three positive "
                f"numbers, and freq={freq} positive."
            )
        self.base, self.interpolation_scale_thw = freq, tuple(interpolation_scale_thw)

    def forward(
        self,
        dim: int,
        positions: tuple[Sequence[Tensor], Sequence[int], Sequence[int]],
        device: torch.device | str,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, ...]:
        """Return a cosine and a sine for each axis in turn: six tensors of `[s, b, 1, width]`.

        Args:
            dim: the head size, a multiple of 16.
            positions: the result of a `PositionGetter3D`. With "BSH", the tables begin `[b, s]`.
            device: the device of the tables.
            dtype: their dtype. The angles are computed in at least float32.
        """
        check_width("dim", dim, 16)
        coordinates, starts, _ = positions
        precision, tables = torch.promote_types(dtype, torch.float32), []
        axes = zip(coordinates, starts, self.interpolation_scale_thw, (2, 3, 3), strict=True)
        for along, start, scale, share in axes:
            turn = angles(
                (along.to(device, precision) + start) / scale, dim // 8 * share, self.base
            )
            tables += [half.to(dtype).tile(2)[:, :, None] for half in (turn.cos(), turn.sin())]
        return tuple(tables)


def apply_rotary_emb(tokens: Tensor, video_rotary_emb: Sequence[Tensor]) -> Tensor:
    """Rotate queries or keys by the tables of a `RoPE3D`.

    Args:
        tokens: `[s, b, h, e]`.
        video_rotary_emb: the six tables of these `s` positions.
    """
    cosines, sines = video_rotary_emb[::2], video_rotary_emb[1::2]
    widths = [cos.shape[-1] for cos in cosines]
    fits = len(video_rotary_emb) == 6 and sum(widths) == tokens.shape[-1]
    if not fits or any(len(table) != len(tokens) for table in video_rotary_emb):
        raise ValueError(
            f"Tables of {[list(table.shape) for table in video_rotary_emb]} do not fit tokens of "
            f"{list(tokens.shape)}. Pass the six of a RoPE3D, in the tokens' layout and sharding."
        )
    axes = zip(tokens.split(widths, -1), cosines, sines, strict=True)
    return torch.cat([backends.rotate(x, cos, sin, False) for x, cos, sin in axes], -1)
