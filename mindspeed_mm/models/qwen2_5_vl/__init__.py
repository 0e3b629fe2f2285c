"""Qwen2.5-VL: images or videos of any size, read by a Qwen2 decoder with M-RoPE."""

from ._config import Qwen2_5_VLConfig
from ._model import Qwen2_5_VLForConditionalGeneration

__all__ = ["Qwen2_5_VLConfig", "Qwen2_5_VLForConditionalGeneration"]
