"""SigLIP: a vision tower, a text tower, and the model that scores one against the other."""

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
