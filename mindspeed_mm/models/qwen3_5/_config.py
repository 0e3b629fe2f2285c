"""The configs of Qwen3.5, dense or with experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from mindspeed_mm.models.llama.config import check_layer_types
from mindspeed_mm.models.llama.moe_config import MoeConfig
from mindspeed_mm.models.qwen3_vl.config import Qwen3VLConfig, TextConfig, VisionConfig

LayerType = Literal["linear_attention", "full_attention"]


@dataclass(frozen=True, kw_only=True)
class Qwen3_5TextConfig(TextConfig):
    """The options of transformers' `Qwen3_5TextConfig`, with its defaults."""

    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    head_dim: int = 256
    max_position_embeddings: int = 32768
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 0.25  # unless the rotary options have their own
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    layer_types: tuple[LayerType, ...] | None = None
    full_attention_interval: int = 4  # unless there are layer_types

    norm_type: ClassVar = "zero_centered_rmsnorm"
    default_sections: ClassVar = (11, 11, 10)
    only: ClassVar = {
        "hidden_act": ("silu", "swish"),  # the delta net's convolution has it too
        # Released configs state these, although transformers builds nothing else.
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mlp_only_layers": ((), None),
    }
    # The state is always in float32 or wider, and the layer for drafting tokens is not built.
    unused: ClassVar = ("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types is not None:
            check_layer_types(self.layer_types, self.num_hidden_layers)
        elif self.full_attention_interval < 1:
            raise ValueError("full_attention_interval is 0. Give 1 for attention in every layer.")
        if self.rotated_width not in range(2, self.head_dim + 1, 2):
            raise ValueError(
                f"partial_rotary_factor would rotate {self.rotated_width} features of a head, but "
                f"that must be an even number from 2 to head_dim={self.head_dim}."
            )

    def layer_type(self, index: int) -> LayerType:
        """Return whether this layer has a delta net or attention, in transformers' words."""
        if self.layer_types is not None:
            return self.layer_types[index]
        is_due = (index + 1) % self.full_attention_interval == 0
        return "full_attention" if is_due else "linear_attention"

    def layer_options(self, index: int) -> dict[str, Any]:
        if self.layer_type(index) == "full_attention":
            widths = {"head_dim": self.head_dim, "rotary_dim": self.rotated_width}
            return super().layer_options(index) | widths | {"output_gate": True}
        return {
            "num_heads": self.linear_num_value_heads,
            "attention_bias": False,
            "mlp_bias": False,
            "delta_net": {
                "num_key_heads": self.linear_num_key_heads,
                "key_head_dim": self.linear_key_head_dim,
                "value_head_dim": self.linear_value_head_dim,
                "conv_kernel_size": self.linear_conv_kernel_dim,
            },
        }

    def _options_of_layers(self, indices: Sequence[int]) -> dict[str, Any]:
        return {"layer_types": tuple(map(self.layer_type, indices))}

    @property
    def rotated_width(self) -> int:
        options = self.rope_scaling or self.rope_parameters or {}
        return int(self.head_dim * options.get("partial_rotary_factor", self.partial_rotary_factor))

    def rope_options(self) -> dict[str, Any]:
        options = super().rope_options()
        options["scaling"].pop("partial_rotary_factor", None)  # it is in `rotated_width`
        return options


@dataclass(frozen=True, kw_only=True)
class Qwen3_5MoeTextConfig(Qwen3_5TextConfig, MoeConfig):
    """The options of transformers' `Qwen3_5MoeTextConfig`, with its defaults."""

    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    norm_topk_prob: bool = True

    only: ClassVar = Qwen3_5TextConfig.only | {
        "decoder_sparse_step": (1,),
        "norm_topk_prob": (True,),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts < 1:
            raise ValueError("num_experts is 0, but every layer has experts. Use the dense model.")

    def layer_options(self, index: int) -> dict[str, Any]:
        options = super().layer_options(index) | self.feed_forward_options(index)
        shared = {"shared_inner_dim": self.shared_expert_intermediate_size, "shared_gate": True}
        return options | {"moe": options["moe"] | shared}


@dataclass(frozen=True, kw_only=True)
class TowerConfig(VisionConfig):
    """The tower of Qwen3-VL, without DeepStack."""

    deepstack_visual_indexes: tuple[int, ...] = ()

    only: ClassVar = {"deepstack_visual_indexes": ((),)}


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(Qwen3VLConfig):
    """The options of transformers' `Qwen3_5Config`, with its defaults."""

    text_config: Qwen3_5TextConfig
    vision_config: TowerConfig
    image_token_id: int = 248056
    video_token_id: int = 248057


@dataclass(frozen=True, kw_only=True)
class Qwen3_5MoeConfig(Qwen3_5Config):
    """The options of transformers' `Qwen3_5MoeConfig`, with its defaults."""

    text_config: Qwen3_5MoeTextConfig
