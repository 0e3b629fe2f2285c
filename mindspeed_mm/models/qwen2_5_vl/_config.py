"""The config of Qwen2.5-VL, nested as transformers writes it now or flat as it was released."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from mindspeed_mm.models.llama.config import Activation, Qwen2Config
from mindspeed_mm.models.llama.grid_config import GridModelConfig, GridTowerConfig


@dataclass(frozen=True, kw_only=True)
class TextConfig(Qwen2Config):
    vocab_size: int = 152064
    hidden_size: int = 8192
    intermediate_size: int = 29568
    num_hidden_layers: int = 80
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 8
    rms_norm_eps: float = 1e-5
    max_window_layers: int | None = 80
    rope_theta: float = 1e6

    def rope_options(self) -> dict[str, Any]:
        options = super().rope_options()
        scaling = {key: value for key, value in options["scaling"].items() if value != "mrope"}
        return options | {
            "sections": scaling.pop("mrope_section", (16, 24, 24)),
            "scaling": scaling,
        }


_TEXT_OPTIONS = {field.name for field in fields(TextConfig)}


@dataclass(frozen=True, kw_only=True)
class VisionConfig(GridTowerConfig):
    depth: int = 32
    hidden_size: int = 3584
    hidden_act: Activation = "silu"
    intermediate_size: int = 3420
    patch_size: int = 14
    tokens_per_second: float = 4
    window_size: int = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    unused: ClassVar = ("in_chans", "spatial_patch_size")  # repeats that transformers never reads

    def __post_init__(self) -> None:
        if self.window_size < self.patch_size * self.spatial_merge_size:
            raise ValueError(
                f"window_size={self.window_size} must hold at least one merged token of "
                f"{self.patch_size * self.spatial_merge_size} pixels a side."
            )


@dataclass(frozen=True, kw_only=True)
class Qwen2_5_VLConfig(GridModelConfig):
    """The options of transformers' `Qwen2_5_VLConfig`, with its defaults."""

    text_config: TextConfig
    vision_config: VisionConfig

    @classmethod
    def override(cls, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Take the decoder's options in either form, and put them where `values` has them."""
        changes = dict(overrides)
        text = changes.pop("text_config", None) or {}
        if not values.get("text_config"):
            return super().override(values, {**changes, **text})
        flat = {name: new for name, new in changes.items() if name in _TEXT_OPTIONS}
        return super().override(values, changes | {"text_config": {**flat, **text}})

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        # Some releases of transformers wrote both forms. The nested one counts.
        names = _TEXT_OPTIONS - {"tie_word_embeddings"}
        flat = {name: values.pop(name) for name in names & values.keys()}
        values["text_config"] = values.get("text_config") or flat
        values["vision_config"] = values.get("vision_config") or {}
        return values
