"""The options of SigLIP."""

from __future__ import annotations

from dataclasses import dataclass, field

from mindspeed_mm.models import ModelConfig


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    attention_dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SiglipVisionConfig(EncoderConfig):
    """The options of transformers' `SiglipVisionConfig`, with its defaults."""

    num_channels: int = 3
    image_size: int = 224
    patch_size: int = 16
    vision_use_head: bool = True


@dataclass(frozen=True, kw_only=True)
class SiglipTextConfig(EncoderConfig):
    """The options of transformers' `SiglipTextConfig`, with its defaults."""

    vocab_size: int = 32000
    max_position_embeddings: int = 64
    projection_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(ModelConfig):
    """The options of transformers' `SiglipConfig`, with its defaults."""

    text_config: SiglipTextConfig = field(default_factory=SiglipTextConfig)
    vision_config: SiglipVisionConfig = field(default_factory=SiglipVisionConfig)

    def __post_init__(self) -> None:
        text, vision = self.text_config, self.vision_config
        width = text.projection_size or text.hidden_size
        if not vision.vision_use_head or width != vision.hidden_size:
            raise ValueError(
                f"Texts are projected to {width} features, so the vision tower needs that "
                f"hidden_size and vision_use_head=True, not {vision.hidden_size} and "
                f"{vision.vision_use_head}."
            )
