"""Patches with one sinusoidal table over a whole video."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext

from ._frames import FramePatches, plain_norm
from ._grids import Device, axis, check_width, over_grid, sincos, sincos_plane

__all__ = ["PatchEmbed2D_3DsincosPE"]


class PatchEmbed2D_3DsincosPE(FramePatches):
    """Embeds each frame's patches, adding a quarter of features for time to three for space.

    The state dict has `proj`, and a buffer `pos_embed` of `[1, frames, patches, embed_dim]`. Other
    sizes get a table of their own. As in MindSpeed-MM, a frame's patches are numbered as if the
    grid had `width` rows of `height` patches.

    Args:
        height: the height that `pos_embed` is for.
        width: its width.
        frame: its number of frames, before `t_patch_size`.
        t_patch_size: divides `frame`. Each frame is still embedded by itself.
        patch_size: the side of a patch.
        in_channels: the number of channels of the video.
        embed_dim: the width of the tokens, a multiple of 16 if there are positions.
        layer_norm: whether a layer norm without parameters precedes the positions.
        flatten: must be True.
        bias: whether `proj` has a bias.
        interpolation_scale: divides the positions of rows and of columns.
        time_interpolation_scale: divides the positions of frames.
        pos_embed_type: "sincos", or None for no positions.
        parallel: the parallel context to bind. None takes the current one.
    """

    pos_embed: Tensor | None

    def __init__(
        self,
        height: int = 64,
        width: int = 64,
        frame: int = 1,
        t_patch_size: int = 1,
        patch_size: int = 2,
        in_channels: int = 4,
        embed_dim: int = 1152,
        layer_norm: bool = False,
        flatten: bool = True,
        bias: bool = True,
        interpolation_scale: float = 1,
        time_interpolation_scale: float = 1,
        pos_embed_type: str | None = "sincos",
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(in_channels, embed_dim, patch_size, bias, parallel=parallel)
        if pos_embed_type not in ("sincos", None):
            raise ValueError(f"pos_embed_type={pos_embed_type!r} must be 'sincos' or None.")
        self.norm, self.embed_dim = plain_norm(embed_dim, layer_norm, flatten, 1e-6), embed_dim
        self.frame = frame // t_patch_size
        self.height, self.width = height // patch_size, width // patch_size
        self.interpolation_scale = interpolation_scale
        self.time_interpolation_scale = time_interpolation_scale
        self.register_buffer("pos_embed", None)
        if pos_embed_type:
            check_width("embed_dim", embed_dim, 16)
            shape = (1, self.frame, self.height * self.width, embed_dim)
            self.pos_embed = torch.empty(shape, dtype=self.parallel.params_dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fill the table."""
        if self.pos_embed is not None:
            table = self._table((self.frame, self.height, self.width), torch.float64, "cpu")
            self.pos_embed.copy_(table.to(self.pos_embed.dtype))

    def forward(self, latent: Tensor) -> Tensor:
        """Map a full video of `[b, frames, c, height, width]` to `[b * frames, patches, d]`."""
        video = latent.transpose(1, 2)
        tokens, grid, table = self.norm(self._by_frame(video)), self._grid(video), self.pos_embed
        if table is not None:
            if grid != (self.frame, self.height, self.width):
                table = self._table(grid, tokens.dtype, tokens.device)
            tokens = (tokens + table).to(latent.dtype)
        return tokens.flatten(0, 1)

    def _table(self, grid: tuple[int, ...], dtype: torch.dtype, device: Device) -> Tensor:
        quarter = self.embed_dim // 4
        times = sincos(axis(grid[0], self.time_interpolation_scale, None, dtype, device), quarter)
        rows, columns = (axis(n, self.interpolation_scale, None, dtype, device) for n in grid[1:])
        table = torch.cat(over_grid([times, sincos_plane(columns, rows, 3 * quarter)]), -1)
        return table.view(1, grid[0], -1, self.embed_dim)
