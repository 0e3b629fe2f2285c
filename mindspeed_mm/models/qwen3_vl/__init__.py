"""Qwen3-VL: images or videos of any size, fed to several layers of a Qwen3 decoder."""

from ._config import Qwen3VLConfig, Qwen3VLMoeConfig
from ._model import Qwen3VLForConditionalGeneration, Qwen3VLMoeForConditionalGeneration

__all__ = [
    "Qwen3VLConfig",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeConfig",
    "Qwen3VLMoeForConditionalGeneration",
]
