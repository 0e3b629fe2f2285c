"""The spec of the SmolVLM family."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from mindspeed_mm.models import FamilySpec, ModelSpec, Sample
from mindspeed_mm.models.llama.planning import example_text, shallow_decoder

from ._config import Idefics3Config
from ._model import Idefics3ForConditionalGeneration, SmolVLMForConditionalGeneration


def _example(sample: Sample) -> dict[str, Any]:
    tower, image = sample.config.vision_config, sample.get("image")
    if image is None:
        return example_text(sample)
    side = tower.image_size
    tiles = math.prod(math.ceil(size / side) for size in image)
    tiles += tiles > 1  # the processor adds the whole image, shrunk to one tile
    tokens = tiles * (side // tower.patch_size // sample.config.scale_factor) ** 2
    pixels = sample.floats(sample.batch, tiles, tower.num_channels, side, side)
    return example_text(sample, tokens) | {"pixel_values": pixels}


def _shallow(config: Idefics3Config) -> tuple[Idefics3Config, list[int]]:
    depth = config.vision_config.num_hidden_layers
    text, repeats = shallow_decoder(config.text_config)
    tower = replace(config.vision_config, num_hidden_layers=min(depth, 1))
    few = replace(config, vision_config=tower, text_config=text)
    return few, [depth, *repeats] if depth else repeats


_CLASSES = {
    "idefics3": Idefics3ForConditionalGeneration,
    "smolvlm": SmolVLMForConditionalGeneration,
}

FAMILY = FamilySpec(
    "smolvlm",
    [
        ModelSpec(cls, model_type=kind, example_inputs=_example, block_kinds=_shallow)
        for kind, cls in _CLASSES.items()
    ],
)
