"""The spec of SigLIP."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature
from mindspeed_mm.models.image_encoders import example_images, image_signature

from ._config import SiglipConfig, SiglipTextConfig
from ._model import SiglipModel, SiglipTextModel, SiglipVisionModel


def _example_captions(sample: Sample, tower: SiglipTextConfig | None = None) -> dict[str, Any]:
    usual = (tower or sample.config).max_position_embeddings
    return {"input_ids": sample.ids(sample.get("tokens", usual))}


def _example_pairs(sample: Sample) -> dict[str, Any]:
    images = example_images(sample, sample.config.vision_config)
    return images | _example_captions(sample, sample.config.text_config) | {"return_loss": True}


def _text_signature(config: SiglipTextConfig, *batch: int) -> Signature:
    shape: list[int | range] = [*batch, range(1, config.max_position_embeddings + 1)]
    mask = Input(shape, "INT64", optional=True)
    return Signature({"input_ids": Input(shape, "INT64"), "attention_mask": mask})


def _pair_signature(config: SiglipConfig) -> Signature:
    ids, mask = _text_signature(config.text_config, -1).inputs.values()
    images = image_signature(config.vision_config, -1).inputs
    # In a batch, one client's texts would be scored against another's images.
    return Signature({"input_ids": ids, **images, "attention_mask": mask}, batched=False)


FAMILY = FamilySpec(
    "siglip",
    [
        ModelSpec(
            SiglipModel,
            model_type="siglip",
            example_inputs=_example_pairs,
            block_kinds=["text_config.num_hidden_layers", "vision_config.num_hidden_layers"],
            signature=_pair_signature,
        ),
        ModelSpec(
            SiglipTextModel,
            model_type="siglip_text_model",
            example_inputs=_example_captions,
            block_kinds=["num_hidden_layers"],
            signature=_text_signature,
        ),
        ModelSpec(
            SiglipVisionModel,
            model_type="siglip_vision_model",
            example_inputs=example_images,
            block_kinds=["num_hidden_layers"],
            signature=image_signature,
        ),
    ],
)
