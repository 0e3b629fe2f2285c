"""The spec of Qwen2.5-VL."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mindspeed_mm.models import FamilySpec, ModelSpec
from mindspeed_mm.models.llama.planning import example_grids, shallow_decoder

from ._config import Qwen2_5_VLConfig
from ._model import Qwen2_5_VLForConditionalGeneration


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
            example_inputs=example_grids,
            block_kinds=_shallow,
        )
    ],
)
