"""Images or videos as sequences of patches, in row-major order of their grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["PatchEmbedding", "patch_grid", "patchify", "unpatchify"]


def patch_grid(x: Tensor, patch_size: Sequence[int], *, crop: bool = False) -> tuple[int, ...]:
    """Return how many patches fit along each spatial dim.

    Args:
        x: `[b, c, *size]`, such as an image or a video.
        patch_size: the size of a patch along each dim of `size`.
        crop: whether to drop a remainder, as a convolution does, instead of refusing it.
    """
    if x.dim() != len(patch_size) + 2:
        raise ValueError(
            f"The input has the shape {list(x.shape)}, but patches of {tuple(patch_size)} need "
            f"[batch, channels] and {len(patch_size)} more axes."
        )
    sides = list(zip(x.shape[2:], patch_size, strict=True))
    if any(side < patch or (side % patch and not crop) for side, patch in sides):
        raise ValueError(
            f"The input's size {tuple(x.shape[2:])} does not divide into patches of "
            f"{tuple(patch_size)}. Resize, crop or pad it to a multiple of that."
        )
    return tuple(side // patch for side, patch in sides)


def patchify(x: Tensor, patch_size: Sequence[int], *, crop: bool = False) -> Tensor:
    """Rearrange an image or a video into a sequence of flat patches.

    Args:
        x: `[b, c, *size]`.
        patch_size: the size of a patch along each dim of `size`.
        crop: whether to drop a remainder, as a convolution does, instead of refusing it.

    Returns:
        `[b, patches, c * prod(patch_size)]`. The channel is the outermost part of the features, as
            in a convolution's weight.
    """
    grid = patch_grid(x, patch_size, crop=crop)
    for axis, (count, patch) in reversed(list(enumerate(zip(grid, patch_size, strict=True), 2))):
        x = x.narrow(axis, 0, count * patch).unflatten(axis, (count, patch))
    x = x.permute(0, *range(2, x.dim(), 2), 1, *range(3, x.dim(), 2))
    return x.flatten(len(grid) + 1).flatten(1, len(grid))


def unpatchify(
    patches: Tensor, grid: Sequence[int], patch_size: Sequence[int], *, channels_last: bool = False
) -> Tensor:
    """Undo `patchify`.

    Args:
        patches: `[b, patches, features]`, the full sequence. All-gather a sharded one first.
        grid: the number of patches along each dim, as from `patch_grid`.
        patch_size: the size of a patch along each dim.
        channels_last: whether the channel is the innermost part of the features, as in the output
            of a DiT's head.

    Returns:
        `[b, c, *size]`.
    """
    axes, volume = len(grid), math.prod(patch_size)
    fits = patches.dim() == 3 and patches.shape[1] == math.prod(grid)
    if not fits or patches.shape[2] % volume or len(patch_size) != axes:
        raise ValueError(
            f"{list(patches.shape)} is no [batch, patches, features] of a grid of {tuple(grid)} "
            f"patches of {tuple(patch_size)}. Gather a sharded sequence first."
        )
    batch, channels = patches.shape[0], patches.shape[2] // volume
    if channels_last:
        x = patches.reshape(batch, *grid, *patch_size, channels).movedim(-1, 1)
    else:
        x = patches.reshape(batch, *grid, channels, *patch_size).movedim(axes + 1, 1)
    x = x.permute(0, 1, *(2 + axis + inner for axis in range(axes) for inner in (0, axes)))
    return x.reshape(batch, channels, *(n * p for n, p in zip(grid, patch_size, strict=True)))


class PatchEmbedding(ParallelLayer):
    """A 2D or 3D convolution whose stride is its kernel size, computed as one matmul.

    The state dict is that of the convolution: `weight` of `[dim, in_channels, *patch_size]` and
    `bias` of `[dim]`. Both are replicated.

    Args:
        in_channels: the number of channels of the input.
        dim: the width of the tokens.
        patch_size: `(height, width)` or `(frames, height, width)`. One number means a square.
        bias: whether the layer has a bias.
        crop: whether to drop a remainder at the far edges instead of refusing it.
        parallel: the parallel context to bind. None takes the current one.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        dim: int,
        patch_size: int | Sequence[int],
        bias: bool = True,
        *,
        crop: bool = False,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.patch_size = (patch_size,) * 2 if isinstance(patch_size, int) else tuple(patch_size)
        if len(self.patch_size) not in (2, 3) or min(self.patch_size) < 1:
            raise ValueError(f"patch_size={patch_size} must be two or three positive numbers.")
        self.in_channels, self.crop, dtype = in_channels, crop, self.parallel.params_dtype
        self.weight = nn.Parameter(torch.empty(dim, in_channels, *self.patch_size, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(dim, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight with the context's `init_method_std`, and zero the bias."""
        nn.init.normal_(self.weight, std=self.parallel.settings.init_method_std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Embed the patches. Nothing is sent.

        Args:
            x: `[b, c, *size]`. With three dims or fewer, it is taken as the result of `patchify` or
                a shard of that, so a rank can embed only its own tokens.

        Returns:
            `[b, patches, dim]`. For patches as input, only their last dim changes.
        """
        patches = x if x.dim() <= 3 else patchify(x, self.patch_size, crop=self.crop)
        weight = self.weight.flatten(1)
        if patches.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"The input {list(x.shape)} has {patches.shape[-1]} values a patch, but "
                f"{self.in_channels} channels in patches of {self.patch_size} make "
                f"{weight.shape[1]}. Check its channels, which come right after the batch."
            )
        return F.linear(patches, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.weight.shape[0]}, patch_size={self.patch_size}"
