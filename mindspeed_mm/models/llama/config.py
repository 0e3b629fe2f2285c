"""The configs of Llama's kin, with the defaults of transformers. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from mindspeed_mm.models import ModelConfig
from mindspeed_mm.models.common.rotary import RotaryEmbedding

C = TypeVar("C", bound="DecoderConfig")

Activation = Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "relu"]
GATED = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_pytorch_tanh": "geglu-tanh",
    "relu": "reglu",
}


def check_layer_types(layer_types: Sequence[str], num_hidden_layers: int) -> None:
    if len(layer_types) != num_hidden_layers:
        raise ValueError(
            f"layer_types has {len(layer_types)} entries, but "
            f"num_hidden_layers={num_hidden_layers}. Give one per layer, or none."
        )


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    """What the families share. Each says by `layer_options` how its layers differ."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rope_parameters: dict | None = None
    rope_theta: float = 10000.0  # this and the next are the older spelling of rope_parameters
    rope_scaling: dict | None = None

    norm_type: ClassVar[str] = "rmsnorm"
    only: ClassVar[dict[str, tuple[Any, ...]]] = {
        "partial_rotary_factor": (1.0, None),
        "qk_layer_norms": (False,),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
        "use_resampler": (False,),
    }
    unused: ClassVar[tuple[str, ...]] = (
        "is_llama_config",
        "neftune_noise_alpha",
        "perceiver_config",
        "pixel_shuffle_factor",
        "pretraining_tp",
    )

    def __post_init__(self) -> None:
        """Where a config has both spellings of the rotary options, neither may lose in silence."""
        for name, value in ((self.rope_scaling or {}) | (self.rope_parameters or {})).items():
            if isinstance(value, str) and not name.endswith("type"):
                raise ValueError(f"The rotary option {name} is {value!r}, but must be a number.")
        if not (newer := self.rope_parameters):
            return
        used = DecoderConfig.rope_options(self)
        thetas = [
            newer.get("rope_theta"),
            self.rope_theta if "rope_theta" in self._source else None,
        ]
        loses_theta = any(theta not in (None, used["theta"]) for theta in thetas)
        loses_scaling = newer.get("rope_type", "default") != "default" and any(
            used["scaling"].get(name, used["scaling"].get("type")) != newer[name]
            for name in ("rope_type", "factor")
            if self.rope_scaling and name in newer
        )
        if loses_theta or loses_scaling:
            raise ValueError(
                f"rope_parameters={newer} contradicts the older spelling, rope_theta="
                f"{self.rope_theta} with rope_scaling={self.rope_scaling}. Use one of the two, "
                "for instance with overrides={'rope_parameters': {...}}."
            )

    def layer_options(self, index: int) -> dict[str, Any]:
        """Return the keywords of `TransformerLayer` that are the family's own."""
        raise NotImplementedError

    def with_layers(self: C, indices: Sequence[int]) -> C:
        """Return the config of a decoder that has only these of the layers."""
        return replace(self, num_hidden_layers=len(indices), **self._options_of_layers(indices))

    def _options_of_layers(self, indices: Sequence[int]) -> dict[str, Any]:
        return {}

    def rope_options(self) -> dict[str, Any]:
        """Return the keywords of `RotaryEmbedding`, from either spelling."""
        scaling = dict(self.rope_scaling or self.rope_parameters or {})
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind in ("llama3", "yarn"):
            scaling.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        if kind == "yarn" and scaling.get("factor") is None:
            original = scaling["original_max_position_embeddings"]
            scaling["factor"] = self.max_position_embeddings / original
        if scaling.get("partial_rotary_factor") == 1:
            del scaling["partial_rotary_factor"]
        return {"theta": scaling.pop("rope_theta", self.rope_theta), "scaling": scaling}

    @property
    def rotated_width(self) -> int:
        """How many features of a head the rope rotates."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def build_rope(self) -> RotaryEmbedding:
        return RotaryEmbedding(self.rotated_width, **self.rope_options())


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    """The options of transformers' `LlamaConfig`, with its defaults."""

    attention_bias: bool = False
    mlp_bias: bool = False

    def layer_options(self, index: int) -> dict[str, Any]:
        return {"attention_bias": self.attention_bias, "mlp_bias": self.mlp_bias}


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(DecoderConfig):
    """The options of transformers' `Qwen2Config`, with its defaults."""

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def layer_options(self, index: int) -> dict[str, Any]:
        biases = {"attention_bias": True, "out_bias": False, "mlp_bias": False}
        return biases | {"sliding_window": self._window(index)}

    def _options_of_layers(self, indices: Sequence[int]) -> dict[str, Any]:
        is_full = (self._window(index) is None for index in indices)
        kinds = ("full_attention" if full else "sliding_attention" for full in is_full)
        return {"layer_types": tuple(kinds)}

    def _window(self, index: int) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            return window if index >= (self.max_window_layers or 0) else None
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if window is None and "sliding_attention" in self.layer_types:
            raise ValueError(
                "layer_types has sliding_attention, which needs use_sliding_window=true and a "
                "sliding_window."
            )
        return window if self.layer_types[index] == "sliding_attention" else None


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(Qwen2Config):
    """The options of transformers' `Qwen3Config`, with its defaults."""

    head_dim: int | None = 128
    attention_bias: bool = False

    def layer_options(self, index: int) -> dict[str, Any]:
        biases = {"attention_bias": self.attention_bias, "out_bias": self.attention_bias}
        return super().layer_options(index) | biases | {"qk_norm": True}
