"""Model families, composed from the layers in `mindspeed_mm.models.common`."""

from ._auto import from_config, from_pretrained, from_transformers
from ._base import PretrainedModel

__all__ = ["PretrainedModel", "from_config", "from_pretrained", "from_transformers"]
