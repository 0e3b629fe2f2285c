"""Wan 2.1, for text-to-video or image-to-video."""

from ._model import WanConfig, WanTransformer3DModel

__all__ = ["WanConfig", "WanTransformer3DModel"]
