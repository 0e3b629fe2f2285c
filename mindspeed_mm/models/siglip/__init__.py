"""SigLIP, which scores texts against images."""

from ._config import SiglipConfig, SiglipTextConfig, SiglipVisionConfig
from ._model import SiglipModel, SiglipTextModel, SiglipVisionModel

__all__ = [
    "SiglipConfig",
    "SiglipModel",
    "SiglipTextConfig",
    "SiglipTextModel",
    "SiglipVisionConfig",
    "SiglipVisionModel",
]
