"""Qwen3-VL: images or videos of any size, fed to several layers of a Qwen3 decoder."""

from ._model import Qwen3VLForConditionalGeneration, Qwen3VLMoeForConditionalGeneration
from .config import Qwen3VLConfig, Qwen3VLMoeConfig

__all__ = [
    "Qwen3VLConfig",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeConfig",
    "Qwen3VLMoeForConditionalGeneration",
]
