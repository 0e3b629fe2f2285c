"""The Vision Transformer, bare and with its classifier."""

from ._model import ViTConfig, ViTForImageClassification, ViTModel

__all__ = ["ViTConfig", "ViTForImageClassification", "ViTModel"]
