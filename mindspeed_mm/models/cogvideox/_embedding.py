"""Turn a prompt with a video into CogVideoX's tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.conditioning import timestep_features
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._config import CogVideoXConfig


class Embedding(ParallelLayer):
    """Projects both streams, and adds their positions if the config has a table of them."""

    pos_embedding: Tensor

    def __init__(self, config: CogVideoXConfig, parallel: ParallelContext) -> None:
        super().__init__(parallel)
        self.config, dim, dtype = config, config.dim, parallel.params_dtype
        self.proj: nn.Module
        if config.patch_size_t is None:
            self.proj = PatchEmbedding(
                config.in_channels, dim, config.patch_size, config.patch_bias, parallel=parallel
            )
        else:  # diffusers gives this one a bias whatever `patch_bias` says, and so do its files
            self.proj = nn.Linear(config.in_channels * math.prod(config.patch), dim, dtype=dtype)
        self.text_proj = nn.Linear(config.text_embed_dim, dim, dtype=dtype)
        if config.use_learned_positional_embeddings:  # a buffer, as in diffusers
            self.register_buffer("pos_embedding", self._first_table(torch.get_default_device()))

    def reset_parameters(self) -> None:
        if self.config.use_learned_positional_embeddings:
            self.pos_embedding.copy_(self._first_table(self.pos_embedding.device))

    def forward(
        self, prompt: Tensor, patches: Tensor, grid: Sequence[int], text_tokens: int
    ) -> tuple[Tensor, Tensor]:
        """Map this rank's [t/(cp tp), b, text_embed_dim] and [s/(cp tp), b, values] to tokens."""
        text, video = self.text_proj(prompt), self.proj(patches)
        split = self.parallel.split_sequence
        if self._takes_learned_table(grid, text_tokens):
            tables = self.pos_embedding[0, :, None].split([text_tokens, math.prod(grid)])
            for_text, for_video = (split(table, 0).to(video.dtype) for table in tables)
            return text + for_text, video + for_video
        if self.config.adds_positions:
            precision = torch.promote_types(video.dtype, torch.float32)
            table = self._sin_cos(split(_positions(grid, precision, video.device), 0))
            video = video + table[:, None].to(video.dtype)
        return text, video

    def _takes_learned_table(self, grid: Sequence[int], text_tokens: int) -> bool:
        """As in diffusers, a video of another length falls back on the fixed table."""
        config = self.config
        if not config.use_learned_positional_embeddings:
            return False
        frames, height, width = (n * side for n, side in zip(grid, config.patch, strict=True))
        learned = config.sample_height, config.sample_width, config.max_text_seq_length
        if (height, width, text_tokens) != learned:
            raise ValueError(
                f"The latents are {height} x {width} and the prompt has {text_tokens} tokens, but "
                f"the positions were learned for sample_height={learned[0]}, "
                f"sample_width={learned[1]} and max_text_seq_length={learned[2]}. Pass those sizes."
            )
        return (frames - 1) * config.temporal_compression_ratio + 1 == config.sample_frames

    def _first_table(self, device: torch.device) -> Tensor:
        """Return [1, t + s, d], with zeros for the text."""
        config = self.config
        frames = (config.sample_frames - 1) // config.temporal_compression_ratio + 1
        sides = (side // config.patch_size for side in (config.sample_height, config.sample_width))
        table = self._sin_cos(_positions((frames, *sides), torch.float32, device))
        return F.pad(table, (0, 0, config.max_text_seq_length, 0))[None]

    def _sin_cos(self, positions: Tensor) -> Tensor:
        """Map [s, 3] to [s, d]. A quarter is for the frame, the rest for the column and the row."""
        config, (frame, row, column) = self.config, positions.unbind(-1)
        in_time = config.temporal_interpolation_scale, config.dim // 4
        in_space = config.spatial_interpolation_scale, 3 * config.dim // 8
        parts: list[Tensor] = []
        for along, (scale, width) in ((frame, in_time), (column, in_space), (row, in_space)):
            cos, sin = timestep_features(along / scale, width).chunk(2, -1)
            parts += sin, cos
        return torch.cat(parts, -1)


def _positions(grid: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    axes = [torch.arange(size, dtype=dtype, device=device) for size in grid]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), -1).flatten(0, -2)
