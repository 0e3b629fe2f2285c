"""The spec of ViT."""

from mindspeed_mm.models import FamilySpec, ModelSpec
from mindspeed_mm.models.image_encoders import example_images, image_signature

from ._model import ViTForImageClassification, ViTModel

FAMILY = FamilySpec(
    "vit",
    [
        ModelSpec(
            cls,
            model_type="vit",
            example_inputs=example_images,
            block_kinds=["num_hidden_layers"],
            signature=image_signature,
        )
        for cls in (ViTModel, ViTForImageClassification)
    ],
)
