"""Llama's kind of language model, with the decoder that vision-language models build on."""

from ._decoder import LlamaDecoder
from ._model import LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM
from .config import LlamaConfig, Qwen2Config, Qwen3Config
from .generator import TextGenerator
from .moe_config import Qwen3MoeConfig

Decoder = LlamaDecoder  # its name in version 0.1

__all__ = [
    "Decoder",
    "LlamaConfig",
    "LlamaDecoder",
    "LlamaForCausalLM",
    "Qwen2Config",
    "Qwen2ForCausalLM",
    "Qwen3Config",
    "Qwen3ForCausalLM",
    "Qwen3MoeConfig",
    "Qwen3MoeForCausalLM",
    "TextGenerator",
]
