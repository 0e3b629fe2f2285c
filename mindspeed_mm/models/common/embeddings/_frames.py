"""What the embeddings of a video's single frames share."""

from __future__ import annotations

from torch import Tensor, nn

from mindspeed_mm.models.common.patches import PatchEmbedding, patch_grid, patchify
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer


class FramePatches(ParallelLayer):
    def __init__(
        self,
        in_channels: int,
        hidden_size: int,
        patch_size: int,
        bias: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.patch_size = patch_size
        self.proj = PatchEmbedding(
            in_channels, hidden_size, patch_size, bias, crop=True, parallel=self.parallel
        )

    def _grid(self, video: Tensor) -> tuple[int, ...]:
        return patch_grid(video, (1, *self.proj.patch_size), crop=True)

    def _by_frame(self, video: Tensor) -> Tensor:
        """Map `[b, c, frames, height, width]` to `[b, frames, patches, d]`."""
        tokens = self.proj(patchify(video, (1, *self.proj.patch_size), crop=True))
        return tokens.unflatten(1, (video.shape[2], -1))


def plain_norm(dim: int, layer_norm: bool, flatten: bool, eps: float) -> nn.Module:
    """Return the norm of flat tokens, which has no parameters."""
    if not flatten:
        raise ValueError("flatten=False is not offered. Pass True, and unflatten the tokens.")
    return nn.LayerNorm(dim, eps, elementwise_affine=False) if layer_norm else nn.Identity()
