"""The spec of Qwen3.5."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_mm.models import FamilySpec, ModelSpec
from mindspeed_mm.models.llama.planning import example_grids, example_text, shallow_decoder

from ._config import Qwen3_5Config
from ._model import (
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5MoeForCausalLM,
    Qwen3_5MoeForConditionalGeneration,
)


def _shallow(config: Qwen3_5Config) -> tuple[Qwen3_5Config, list[int]]:
    """One block stands for all of the tower's."""
    tower, (text, layers) = config.vision_config, shallow_decoder(config.text_config)
    small = replace(config, vision_config=replace(tower, depth=1), text_config=text)
    return small, [tower.depth, *layers]


_FOR_TEXT = {"qwen3_5_text": Qwen3_5ForCausalLM, "qwen3_5_moe_text": Qwen3_5MoeForCausalLM}
_WITH_TOWER = {
    "qwen3_5": Qwen3_5ForConditionalGeneration,
    "qwen3_5_moe": Qwen3_5MoeForConditionalGeneration,
}

FAMILY = FamilySpec(
    "qwen3_5",
    [
        ModelSpec(cls, model_type=kind, example_inputs=example_text, block_kinds=shallow_decoder)
        for kind, cls in _FOR_TEXT.items()
    ]
    + [
        ModelSpec(cls, model_type=kind, example_inputs=example_grids, block_kinds=_shallow)
        for kind, cls in _WITH_TOWER.items()
    ],
)
