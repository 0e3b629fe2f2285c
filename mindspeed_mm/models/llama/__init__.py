"""Llama, Qwen2 and Qwen3, and the decoder that vision-language models build on."""

from ._decoder import Decoder
from ._model import LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM
from .config import LlamaConfig, Qwen2Config, Qwen3Config
from .generator import TextGenerator

__all__ = [
    "Decoder",
    "LlamaConfig",
    "LlamaForCausalLM",
    "Qwen2Config",
    "Qwen2ForCausalLM",
    "Qwen3Config",
    "Qwen3ForCausalLM",
    "TextGenerator",
]
