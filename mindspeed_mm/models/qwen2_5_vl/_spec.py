"""The spec of Qwen2.5-VL."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from mindspeed_mm.models import FamilySpec, ModelSpec, Sample
from mindspeed_mm.models.llama.planning import example_text, shallow_decoder

from ._config import Qwen2_5_VLConfig
from ._model import Qwen2_5_VLForConditionalGeneration


def _example(sample: Sample) -> dict[str, Any]:
    tower = sample.config.vision_config
    size = sample.get("video") or sample.get("image")
    if size is None:
        return example_text(sample)
    # A video costs what an image with that many frames does.
    frames = math.ceil(math.prod(size[:-2]) / tower.temporal_patch_size)
    merge = tower.spatial_merge_size
    rows, columns = sample.patches(size[-2:], (merge * tower.patch_size,) * 2)
    tokens = frames * rows * columns
    values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    inputs = example_text(sample, tokens)
    return inputs | {
        "pixel_values": sample.floats(sample.batch * tokens * merge**2, values),
        "image_grid_thw": sample.values([[frames, merge * rows, merge * columns]] * sample.batch),
        "position_ids": inputs["input_ids"].expand(3, -1, -1),
    }


def _shallow(config: Qwen2_5_VLConfig) -> tuple[Qwen2_5_VLConfig, list[int]]:
    """The tower's blocks attend either in windows or to full frames."""
    tower = config.vision_config
    kinds = Counter(index in tower.fullatt_block_indexes for index in range(tower.depth))
    full = tuple(index for index, is_full in enumerate(kinds) if is_full)
    tower = replace(tower, depth=len(kinds), fullatt_block_indexes=full)
    text, repeats = shallow_decoder(config.text_config)
    return replace(config, vision_config=tower, text_config=text), [*kinds.values(), *repeats]


FAMILY = FamilySpec(
    "qwen2_5_vl",
    [
        ModelSpec(
            Qwen2_5_VLForConditionalGeneration,
            model_type="qwen2_5_vl",
            example_inputs=_example,
            block_kinds=_shallow,
        )
    ],
)
