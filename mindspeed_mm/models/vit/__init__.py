"""The Vision Transformer."""

from ._model import ViTConfig, ViTForImageClassification, ViTModel

__all__ = ["ViTConfig", "ViTForImageClassification", "ViTModel"]
