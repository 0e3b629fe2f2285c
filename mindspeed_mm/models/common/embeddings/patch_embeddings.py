"""Turn videos into tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.patches import PatchEmbedding, patch_grid, patchify
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._frames import FramePatches, plain_norm
from ._grids import axis, check_width, sincos, sincos_plane

__all__ = ["PatchEmbed2D", "PatchEmbed3D", "VideoPatch2D", "VideoPatch3D", "VideoPatchEmbed2D"]


class PatchEmbed2D(FramePatches):
    """Embeds the patches of each frame, dropping a remainder. `proj` has a `Conv2d`'s weights.

    Args:
        patch_size: the side of a patch.
        in_channels: the number of channels of the video.
        embed_dim: the width of the tokens.
        bias: whether `proj` has a bias.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        patch_size: int = 16,
        in_channels: int = 3,
        embed_dim: int = 768,
        bias: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(in_channels, embed_dim, patch_size, bias, parallel=parallel)

    def forward(self, latent: Tensor) -> Tensor:
        """Map `[b, c, frames, height, width]` to `[b, patches, d]`. The frames may be a shard."""
        return self._by_frame(latent).flatten(1, 2)


class VideoPatch2D(FramePatches):
    """`PatchEmbed2D` with the arguments of CogVideoX 1.0.

    Args:
        in_channels: the number of channels of the video.
        hidden_size: the width of the tokens.
        patch_size: the side of a patch.
        bias: whether `proj` has a bias.
        parallel: the parallel context to bind. None takes the current one.
    """

    def forward(
        self, latent: Tensor, encoder_outputs: object, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Return the tokens `[b, patches, d]`, and None for the images.

        Args:
            latent: `[b, c, frames, height, width]`.
            encoder_outputs: not read. The model joins the text to the tokens itself.
            **kwargs: not read, so that one call serves `VideoPatch3D` too.
        """
        return self._by_frame(latent).flatten(1, 2), None


class VideoPatch3D(ParallelLayer):
    """Embeds 3D patches with a linear layer, `proj`, as CogVideoX 1.5 does.

    Args:
        in_channels: the number of channels of the video.
        hidden_size: the width of the tokens.
        patch_size: `(frames, height, width)`, which must divide the video's.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_size: int,
        patch_size: Sequence[int],
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.patch_size, features = patch_size, in_channels * math.prod(patch_size)
        self.proj = nn.Linear(features, hidden_size, dtype=self.parallel.params_dtype)

    def forward(
        self, latent: Tensor, encoder_outputs: object, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Return the tokens `[b, patches, d]`, and None for the images.

        Args:
            latent: `[b, c, frames, height, width]`.
            encoder_outputs: not read. The model joins the text to the tokens itself.
            **kwargs: `rope_T`, `rope_H` and `rope_W`, if given, must be the grid of patches.
        """
        grid = patch_grid(latent, self.patch_size)
        for name, size in zip(("rope_T", "rope_H", "rope_W"), grid, strict=True):
            if int(kwargs.get(name, size)) != size:
                raise ValueError(
                    f"{name}={kwargs[name]}, but a video of {list(latent.shape)} has a grid of "
                    f"{grid} patches. Pass that grid, or leave it out."
                )
        return self.proj(patchify(latent, self.patch_size)), None


class PatchEmbed3D(ParallelLayer):
    """Embeds 3D patches, padding the far edges with zeros. `proj` has a `Conv3d`'s weights.

    Args:
        patch_size: `(frames, height, width)`.
        in_chans: the number of channels of the video.
        embed_dim: the width of the tokens.
        norm_layer: builds the `norm` of the tokens from their width.
        flatten: whether the output is `[b, patches, d]`, or else `[b, d, *grid]`.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        patch_size: Sequence[int] = (2, 4, 4),
        in_chans: int = 3,
        embed_dim: int = 96,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.patch_size, self.flatten = patch_size, flatten
        self.in_chans, self.embed_dim = in_chans, embed_dim
        self.proj = PatchEmbedding(in_chans, embed_dim, patch_size, parallel=self.parallel)
        self.norm = None if norm_layer is None else norm_layer(embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        """Embed `[b, c, frames, height, width]`."""
        sides = zip(reversed(x.shape), reversed(self.patch_size), strict=False)
        padding = [amount for side, patch in sides for amount in (0, -side % patch)]
        x = F.pad(x, padding) if any(padding) else x
        grid, tokens = patch_grid(x, self.patch_size), self.proj(x)
        tokens = tokens if self.norm is None else self.norm(tokens)
        return tokens if self.flatten else tokens.transpose(1, 2).unflatten(2, grid)


class VideoPatchEmbed2D(FramePatches):
    """`PatchEmbed2D` with sinusoidal positions, for a video that is followed by still images.

    The positions of a video of another size are stretched to span the size given here.

    Args:
        num_frames: the number of frames that the positions span, before `patch_size_t`.
        height: the height that they span.
        width: the width that they span.
        patch_size_t: divides `num_frames`. Each frame is still embedded by itself.
        patch_size: the side of a patch.
        in_channels: the number of channels of the video.
        embed_dim: the width of the tokens, a multiple of 4 if there are positions.
        layer_norm: whether a layer norm without parameters precedes the positions.
        flatten: must be True.
        bias: whether `proj` has a bias.
        interpolation_scale: divides the positions of rows and of columns.
        interpolation_scale_t: divides the positions of frames.
        use_abs_pos: whether the positions are added.
        eps: the epsilon of the norm.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        num_frames: int = 1,
        height: int = 224,
        width: int = 224,
        patch_size_t: int = 1,
        patch_size: int = 16,
        in_channels: int = 3,
        embed_dim: int = 768,
        layer_norm: bool = False,
        flatten: bool = True,
        bias: bool = True,
        interpolation_scale: Sequence[float] = (1, 1),
        interpolation_scale_t: float = 1,
        use_abs_pos: bool = True,
        eps: float = 1e-6,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(in_channels, embed_dim, patch_size, bias, parallel=parallel)
        if use_abs_pos:
            check_width("embed_dim", embed_dim, 4)
        self.norm, self.use_abs_pos = plain_norm(embed_dim, layer_norm, flatten, eps), use_abs_pos
        self.height, self.width = height // patch_size, width // patch_size
        odd = num_frames % 2  # the first frame of an odd number stands alone
        self.num_frames, self.patch_size_t = (num_frames - odd) // patch_size_t + odd, patch_size_t
        self.interpolation_scale = interpolation_scale
        self.interpolation_scale_t = interpolation_scale_t

    def forward(
        self,
        latent: Tensor,
        num_frames: int,
        *,
        first_frame: int = 0,
        total_frames: int | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the video's tokens `[b, patches, d]` and the images' `[b * images, patches, d]`.

        Either is None if there are none. A lone frame counts as an image.

        Args:
            latent: `[b, c, num_frames + images, height, width]`.
            num_frames: how many of the frames are the video's.
            first_frame: if they are a shard, the index of the first in the full video.
            total_frames: the length of the full video. None means that the frames are no shard.
        """
        tokens, num_frames = self.norm(self._by_frame(latent)), int(num_frames)
        total = self._full_length(tokens.shape[1], num_frames, first_frame, total_frames)
        video, images = tokens[:, :num_frames], tokens[:, num_frames:]
        if self.use_abs_pos:
            like, width = (tokens.dtype, tokens.device), tokens.shape[-1]
            _, rows, columns = self._grid(latent)
            plane = sincos_plane(
                axis(rows, self.interpolation_scale[0], self.height, *like),
                axis(columns, self.interpolation_scale[1], self.width, *like),
                width,
            )
            frames = axis(max(total, 1), self.interpolation_scale_t, self.num_frames, *like)
            times = sincos(frames, width)[:, None]
            video = (video + plane + times[first_frame : first_frame + num_frames]).to(tokens.dtype)
            images = (images + plane + times[:1]).to(tokens.dtype)
        if total == tokens.shape[1] == num_frames == 1:
            return None, video.flatten(1, 2)
        return (
            video.flatten(1, 2) if num_frames else None,
            images.flatten(0, 1) if images.shape[1] else None,
        )

    def _full_length(self, held: int, frames: int, first: int, total: int | None) -> int:
        total = frames if total is None else total
        if not (0 <= frames <= held and 0 <= first <= total - frames):
            raise ValueError(
                f"num_frames={frames} from first_frame={first} must lie within the input's {held} "
                f"frames and the video's total_frames={total}."
            )
        return total
