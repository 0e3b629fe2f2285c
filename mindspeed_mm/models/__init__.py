"""Model families, composed from the layers in `mindspeed_mm.models.common`."""

from ._auto import from_config, from_pretrained, from_transformers
from ._base import PretrainedModel
from ._labels import labels_per_replica

__all__ = [
    "PretrainedModel",
    "from_config",
    "from_pretrained",
    "from_transformers",
    "labels_per_replica",
]
