"""HunyuanVideo, for text-to-video or image-to-video."""

from ._model import HunyuanVideoConfig, HunyuanVideoTransformer3DModel

__all__ = ["HunyuanVideoConfig", "HunyuanVideoTransformer3DModel"]
