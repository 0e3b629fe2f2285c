"""Model families, composed from the layers in `mindspeed_mm.models.common`.

Our families are built on the names that this package exports, so yours can be too.
"""

from ._blocks import Blocks
from ._config import ModelConfig
from ._denoiser import Denoiser, DenoiserOutput, attention_names
from ._inputs import hidden_keys
from ._pretrained import PretrainedModel, from_config, from_pretrained, from_transformers
from ._sample import Sample
from ._signature import Input, Signature
from ._spec import FamilySpec, ModelSpec
from .entry import entry_point
from .labels import labels_per_replica
from .registry import register_family

__all__ = [
    "Blocks",
    "Denoiser",
    "DenoiserOutput",
    "FamilySpec",
    "Input",
    "ModelConfig",
    "ModelSpec",
    "PretrainedModel",
    "Sample",
    "Signature",
    "attention_names",
    "entry_point",
    "from_config",
    "from_pretrained",
    "from_transformers",
    "hidden_keys",
    "labels_per_replica",
    "register_family",
]
