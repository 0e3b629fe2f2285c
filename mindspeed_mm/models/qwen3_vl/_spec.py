"""The spec of Qwen3-VL."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from mindspeed_mm.models import FamilySpec, ModelSpec
from mindspeed_mm.models.llama.planning import example_grids, shallow_decoder

from ._model import Qwen3VLForConditionalGeneration, Qwen3VLMoeForConditionalGeneration
from .config import Qwen3VLConfig


def _shallow(config: Qwen3VLConfig) -> tuple[Qwen3VLConfig, list[int]]:
    """Keep all of DeepStack. One block stands for each run that it cuts the tower into."""
    tower = config.vision_config
    fed = tuple(range(len(tower.deepstack_visual_indexes)))
    blocks = _runs(tower.depth, tower.deepstack_visual_indexes)
    text, layers = shallow_decoder(config.text_config, kept=len(fed))
    tower = replace(tower, depth=len(blocks), deepstack_visual_indexes=fed)
    return replace(config, vision_config=tower, text_config=text), [*blocks, *layers]


def _runs(depth: int, cut_after: tuple[int, ...]) -> list[int]:
    borders = sorted({0, depth, *(index + 1 for index in cut_after)})
    return [stop - start for start, stop in pairwise(borders)]


_CLASSES = {
    "qwen3_vl": Qwen3VLForConditionalGeneration,
    "qwen3_vl_moe": Qwen3VLMoeForConditionalGeneration,
}

FAMILY = FamilySpec(
    "qwen3_vl",
    [
        ModelSpec(cls, model_type=kind, example_inputs=example_grids, block_kinds=_shallow)
        for kind, cls in _CLASSES.items()
    ],
)
