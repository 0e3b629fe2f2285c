"""Tables over the points of a grid, made on the device that uses them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_mm.models.common.conditioning import timestep_features

Device = torch.device | str | None


def axis(
    size: int, scale: float, base_size: int | None, dtype: torch.dtype, device: Device
) -> Tensor:
    """Return `size` coordinates in at least float32, stretched to span `base_size / scale`."""
    if scale <= 0:
        raise ValueError(f"The interpolation scale {scale} must be positive. 1 changes nothing.")
    step = (1 if base_size is None else base_size / max(size, 1)) / scale
    return torch.arange(size, dtype=torch.promote_types(dtype, torch.float32), device=device) * step


def over_grid(lines: Sequence[Tensor]) -> list[Tensor]:
    """Repeat each axis' `[size, d]` to `[prod(sizes), d]`, in row-major order of the grid."""
    sizes = [len(line) for line in lines]
    return [
        line.view(*(n if i == own else 1 for i, n in enumerate(sizes)), line.shape[1])
        .expand(*sizes, -1)
        .flatten(0, -2)
        for own, line in enumerate(lines)
    ]


def check_width(name: str, width: int, multiple: int) -> None:
    if width < 1 or width % multiple:
        raise ValueError(
            f"{name}={width} does not split into pairs of features for each axis. "
            f"Use a positive multiple of {multiple}."
        )


def sincos(coordinates: Tensor, width: int) -> Tensor:
    """Return `[size, width]`, with the sines before the cosines."""
    return timestep_features(coordinates, width).roll(width // 2, -1)


def sincos_plane(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """Return `[rows * columns, width]`, with the column's features before the row's."""
    return torch.cat(over_grid([sincos(line, width // 2) for line in (rows, columns)])[::-1], -1)


def angles(coordinates: Tensor, width: int, theta: float) -> Tensor:
    """Return `[..., width / 2]`, the rotary angle of each pair of features."""
    pairs = torch.arange(0, width, 2, dtype=coordinates.dtype, device=coordinates.device)
    return coordinates[..., None] * theta ** (-pairs / width)
