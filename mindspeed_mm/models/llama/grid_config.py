"""The options that Qwen's vision-language models have in common. Internal."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mindspeed_mm.models import ModelConfig
from mindspeed_mm.models.common.rotary import RotaryEmbedding

from .config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class GridTowerConfig(ModelConfig):
    """A tower that takes flat patches with their grids, and merges each cell into a token."""

    hidden_size: int
    patch_size: int
    num_heads: int = 16
    in_channels: int = 3
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    out_hidden_size: int = 3584
    rope_parameters: dict | None = None

    @property
    def patch(self) -> tuple[int, int, int]:
        return self.temporal_patch_size, self.patch_size, self.patch_size

    @property
    def values_per_patch(self) -> int:
        return self.in_channels * math.prod(self.patch)

    def build_rope(self) -> RotaryEmbedding:
        scaling = {k: v for k, v in (self.rope_parameters or {}).items() if v != "axial"}
        per_axis = self.hidden_size // self.num_heads // 2
        return RotaryEmbedding(
            (per_axis, per_axis), scaling.pop("rope_theta", 1e4), scaling=scaling
        )


@dataclass(frozen=True, kw_only=True)
class GridModelConfig(ModelConfig):
    """Such a tower before a decoder. A family narrows the types of the two sections."""

    text_config: DecoderConfig
    vision_config: GridTowerConfig
    image_token_id: int = 151655
    video_token_id: int = 151656
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.vision_config.out_hidden_size != self.text_config.hidden_size:
            raise ValueError(
                f"The tower's out_hidden_size={self.vision_config.out_hidden_size} must be the "
                f"decoder's hidden_size={self.text_config.hidden_size}."
            )
