"""The options of Idefics3, which SmolVLM shares."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from mindspeed_mm.models import ModelConfig
from mindspeed_mm.models.llama import LlamaConfig, Qwen2Config, Qwen3Config
from mindspeed_mm.models.siglip import SiglipVisionConfig

_DECODERS: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}


@dataclass(frozen=True, kw_only=True)
class Idefics3VisionConfig(SiglipVisionConfig):
    """The options of transformers' `Idefics3VisionConfig`, with its defaults."""

    only: ClassVar = {"vision_use_head": (False,)}
    unused: ClassVar = ("max_image_size", "size", "use_base_siglip")  # the processor has its own

    hidden_size: int = 1152
    num_attention_heads: int = 16
    patch_size: int = 32
    vision_use_head: bool = False


@dataclass(frozen=True, kw_only=True)
class Idefics3Config(ModelConfig):
    """The options of transformers' `Idefics3Config`, with its defaults."""

    unused: ClassVar = ("use_reentrant_checkpointing", "vocab_size")  # text_config has the latter

    text_config: LlamaConfig | Qwen2Config = field(
        default_factory=lambda: LlamaConfig(rms_norm_eps=1e-5)
    )
    vision_config: Idefics3VisionConfig = field(default_factory=Idefics3VisionConfig)
    image_token_id: int = 128257
    scale_factor: int = 2
    tie_word_embeddings: bool = False

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(text := values.get("text_config"), dict):
            if (kind := text.get("model_type", "llama")) not in _DECODERS:
                raise ValueError(
                    f"The text_config's model_type={kind!r} is not implemented. "
                    f"These are: {', '.join(_DECODERS)}."
                )
            values["text_config"] = _DECODERS[kind].from_dict(text)
        return values
