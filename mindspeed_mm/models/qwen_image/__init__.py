"""Qwen-Image, for text-to-image or image editing."""

from ._model import QwenImageConfig, QwenImageTransformer2DModel

__all__ = ["QwenImageConfig", "QwenImageTransformer2DModel"]
