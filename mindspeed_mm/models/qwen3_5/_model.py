"""The four models of Qwen3.5, with the names that their weights have in files."""

from __future__ import annotations

from typing import ClassVar

from mindspeed_mm.models.llama import LlamaDecoder, TextGenerator
from mindspeed_mm.models.llama.causal_lm import CausalLM
from mindspeed_mm.models.qwen3_vl import Qwen3VLForConditionalGeneration

from ._config import Qwen3_5Config, Qwen3_5MoeConfig, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
_OF_DELTA_NET = (*_PROJECTIONS, "conv1d", "A_log", "dt_bias", "norm")
# The released files have a further layer, which drafts tokens for speculative decoding.
_IGNORED = (*TextGenerator.ignored_keys, "mtp.*")
# They have these vectors of the delta net in float32, and all else in bfloat16.
_IN_FLOAT32 = ("*.attn.A_log", "*.attn.norm.weight")


class _Decoder(LlamaDecoder):
    file_names: ClassVar = LlamaDecoder.file_names | {
        **{f"attn.{name}": f"linear_attn.{name}" for name in _OF_DELTA_NET},
        "shared_expert.net.0.proj": "shared_expert.up_proj + shared_expert.gate_proj",
        "shared_expert.net.2": "shared_expert.down_proj",
        # We write all experts of a layer as two tensors, as in the released files.
        "mlp.experts.gate_up_proj": (
            "mlp.experts.gate_up_proj",
            *LlamaDecoder.file_names["mlp.experts.gate_up_proj"],
        ),
        "mlp.experts.down_proj": (
            "mlp.experts.down_proj",
            *LlamaDecoder.file_names["mlp.experts.down_proj"],
        ),
    }


class Qwen3_5ForCausalLM(CausalLM):
    """Qwen3.5 for text alone. It also loads from the folder of a vision-language model."""

    config: Qwen3_5TextConfig
    config_section: ClassVar = "text_config"
    # We write the first spelling, and PEFT knows the modules by the last.
    file_names: ClassVar = {"model": ("model", "model.language_model", "model")}
    ignored_keys: ClassVar = (*_IGNORED, "model.visual.*")
    keep_in_float32: ClassVar = _IN_FLOAT32
    _decoder_class = _Decoder


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """Qwen3.5 for text alone, with a mixture of experts and a shared expert in every layer."""

    config: Qwen3_5MoeTextConfig


class Qwen3_5ForConditionalGeneration(Qwen3VLForConditionalGeneration):
    """Qwen3.5 with dense feed-forward layers, for text, images and videos."""

    config: Qwen3_5Config
    ignored_keys: ClassVar = _IGNORED
    keep_in_float32: ClassVar = _IN_FLOAT32
    _decoder_class = _Decoder


class Qwen3_5MoeForConditionalGeneration(Qwen3_5ForConditionalGeneration):
    """Qwen3.5 with experts, for text, images and videos."""

    config: Qwen3_5MoeConfig
