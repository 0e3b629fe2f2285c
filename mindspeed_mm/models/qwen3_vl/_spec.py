"""The spec of Qwen3-VL."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from mindspeed_mm.models import FamilySpec, ModelSpec
from mindspeed_mm.models.llama.planning import example_grids

from ._config import Qwen3VLConfig
from ._model import Qwen3VLForConditionalGeneration


def _shallow(config: Qwen3VLConfig) -> tuple[Qwen3VLConfig, list[int]]:
    """Keep all of DeepStack. One block stands for each run that it cuts either stack into."""
    tower, text = config.vision_config, config.text_config
    fed = tuple(range(len(tower.deepstack_visual_indexes)))
    blocks = _runs(tower.depth, tower.deepstack_visual_indexes)
    layers = _runs(text.num_hidden_layers, fed)
    tower = replace(tower, depth=len(blocks), deepstack_visual_indexes=fed)
    text = replace(text, num_hidden_layers=len(layers))
    return replace(config, vision_config=tower, text_config=text), [*blocks, *layers]


def _runs(depth: int, cut_after: tuple[int, ...]) -> list[int]:
    borders = sorted({0, depth, *(index + 1 for index in cut_after)})
    return [stop - start for start, stop in pairwise(borders)]


FAMILY = FamilySpec(
    "qwen3_vl",
    [
        ModelSpec(
            Qwen3VLForConditionalGeneration,
            model_type="qwen3_vl",
            example_inputs=example_grids,
            block_kinds=_shallow,
        )
    ],
)
