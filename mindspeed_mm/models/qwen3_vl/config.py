"""The configs of Qwen3-VL, dense or with experts. Internal."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from mindspeed_mm.models.llama.config import Activation, DecoderConfig
from mindspeed_mm.models.llama.grid_config import GridModelConfig, GridTowerConfig
from mindspeed_mm.models.llama.moe_config import MoeConfig


@dataclass(frozen=True, kw_only=True)
class TextConfig(DecoderConfig):
    """Qwen3's layers, without its sliding windows."""

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    head_dim: int | None = 128
    max_position_embeddings: int = 128000
    rope_theta: float = 5e5
    attention_bias: bool = False

    default_sections: ClassVar = (24, 20, 20)

    def layer_options(self, index: int) -> dict[str, Any]:
        return {"attention_bias": self.attention_bias, "mlp_bias": False, "qk_norm": True}

    def rope_options(self) -> dict[str, Any]:
        options = super().rope_options()
        scaling = options["scaling"]
        stated = scaling.pop("mrope_section", self.default_sections)
        is_list = isinstance(stated, list | tuple) and len(stated) == 3
        if not is_list or any(type(count) is not int or count < 0 for count in stated):
            raise ValueError(
                f"mrope_section={stated} must be three counts of frequencies: for time, height "
                "and width."
            )
        if not scaling.pop("mrope_interleaved", True):
            raise ValueError(
                "mrope_interleaved is off, but this model always interleaves, in transformers "
                "too. Remove the option."
            )
        # As in transformers, height and width get the turns that exist, and time gets the rest.
        pairs = self.rotated_width // 2
        height, width = (min(stated[axis], len(range(axis, pairs, 3))) for axis in (1, 2))
        sections = pairs - height - width, height, width
        return options | {"sections": sections, "alternate_sections": True}


@dataclass(frozen=True, kw_only=True)
class MoeTextConfig(TextConfig, MoeConfig):
    """The same layers with experts, whose weights always add up to 1."""

    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 16
    head_dim: int | None = None
    num_experts: int = 60
    num_experts_per_tok: int = 4
    moe_intermediate_size: int = 1408
    norm_topk_prob: bool = True

    only: ClassVar = MoeConfig.only | {"norm_topk_prob": (True,)}

    def layer_options(self, index: int) -> dict[str, Any]:
        return super().layer_options(index) | self.feed_forward_options(index)


@dataclass(frozen=True, kw_only=True)
class VisionConfig(GridTowerConfig):
    depth: int = 27
    hidden_size: int = 1152
    hidden_act: Activation = "gelu_pytorch_tanh"
    intermediate_size: int = 4304
    patch_size: int = 16
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def __post_init__(self) -> None:
        indexes = list(self.deepstack_visual_indexes)
        if indexes != [index for index in range(self.depth) if index in indexes]:
            raise ValueError(
                f"deepstack_visual_indexes={indexes} must name blocks of the tower, each once and "
                f"in rising order. With depth={self.depth}, the last is {self.depth - 1}."
            )
        if self.num_position_embeddings < 1:
            raise ValueError("num_position_embeddings is 0, but the tower needs a position grid.")

    @property
    def learned_side(self) -> int:
        """The side of the square of learned positions."""
        return math.isqrt(self.num_position_embeddings)


@dataclass(frozen=True, kw_only=True)
class Qwen3VLConfig(GridModelConfig):
    """The options of transformers' `Qwen3VLConfig`, with its defaults."""

    text_config: TextConfig
    vision_config: VisionConfig

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"text_config": {}, "vision_config": {}} | values

    def __post_init__(self) -> None:
        super().__post_init__()
        indexes = list(self.vision_config.deepstack_visual_indexes)
        if len(indexes) > self.text_config.num_hidden_layers:
            raise ValueError(
                f"deepstack_visual_indexes={indexes} feeds {len(indexes)} layers of the decoder, "
                f"but num_hidden_layers={self.text_config.num_hidden_layers}. Name fewer blocks."
            )


@dataclass(frozen=True, kw_only=True)
class Qwen3VLMoeConfig(Qwen3VLConfig):
    """The options of transformers' `Qwen3VLMoeConfig`, with its defaults."""

    text_config: MoeTextConfig
