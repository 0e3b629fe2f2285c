"""CogVideoX, for text-to-video or image-to-video."""

from ._config import CogVideoXConfig
from ._model import CogVideoXTransformer3DModel

__all__ = ["CogVideoXConfig", "CogVideoXTransformer3DModel"]
