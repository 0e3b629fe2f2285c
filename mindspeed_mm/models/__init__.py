"""Model families, composed from the layers in `mindspeed_mm.models.common`."""

from ._pretrained import PretrainedModel
from .labels import labels_per_replica
from .resolving import from_config, from_pretrained, from_transformers

__all__ = [
    "PretrainedModel",
    "from_config",
    "from_pretrained",
    "from_transformers",
    "labels_per_replica",
]
