"""Operations on the frames of a video. Internal."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def check_video(x: Tensor) -> None:
    if x.dim() != 5 or x.shape[2] == 0:
        raise ValueError(
            f"The input has the shape {list(x.shape)}, but must be [b, c, frames, height, width] "
            "with at least one frame. Pass images as x.unsqueeze(2)."
        )


def check_images_or_video(x: Tensor) -> None:
    if x.dim() not in (4, 5):
        raise ValueError(
            f"The input has the shape {list(x.shape)}. Pass images as [b, c, height, width], "
            "or videos as [b, c, frames, height, width]."
        )


def per_frame(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of `[b, c, height, width]` to images, or to each frame of videos."""
    check_images_or_video(x)
    if x.dim() == 4:
        return function(x)
    images = function(x.transpose(1, 2).flatten(0, 1))
    return images.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)


def repeat_first_frame(x: Tensor, count: int) -> Tensor:
    """Put `count` copies of the first frame in front of `[b, c, frames, height, width]`."""
    check_video(x)
    if count == 0:
        return x
    return torch.cat([x[:, :, :1].expand(-1, -1, count, -1, -1), x], dim=2)
