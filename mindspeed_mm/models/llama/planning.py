"""The parts of a spec that every model around a decoder needs for the planner. Internal."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, TypeVar

from mindspeed_mm.models import Sample

from .config import DecoderConfig

C = TypeVar("C", bound=DecoderConfig)


def example_text(sample: Sample, image_tokens: int = 0) -> dict[str, Any]:
    """Return a labelled text that begins with `image_tokens` placeholders."""
    ids = sample.ids(length := sample.need("tokens"))
    if image_tokens > length:
        raise ValueError(
            f"The pixels make {image_tokens} tokens, but the whole sample has {length}. "
            "Raise --tokens, which counts them too."
        )
    if image_tokens:
        ids[:, :image_tokens] = sample.config.image_token_id
    return {"input_ids": ids, "labels": ids}


def example_grids(sample: Sample) -> dict[str, Any]:
    """Return a labelled text with the image or video of a `GridGenerator`, if it has one."""
    tower = sample.config.vision_config
    size = sample.get("video") or sample.get("image")
    if size is None:
        return example_text(sample)
    # A video costs what an image with that many frames does.
    frames = math.ceil(math.prod(size[:-2]) / tower.temporal_patch_size)
    merge = tower.spatial_merge_size
    rows, columns = sample.patches(size[-2:], (merge * tower.patch_size,) * 2)
    tokens = frames * rows * columns
    inputs = example_text(sample, tokens)
    return inputs | {
        "pixel_values": sample.floats(sample.batch * tokens * merge**2, tower.values_per_patch),
        "image_grid_thw": sample.values([[frames, merge * rows, merge * columns]] * sample.batch),
        "position_ids": inputs["input_ids"].expand(3, -1, -1),
    }


def shallow_decoder(config: C, kept: int = 0) -> tuple[C, list[int]]:
    """Layers are of one kind if they have the same window and feed-forward layer.

    Args:
        kept: how many of the first layers stand for themselves alone.
    """
    firsts: dict[tuple[int, str], int] = {}
    repeats = Counter(
        firsts.setdefault((min(index, kept), repr(config.layer_options(index))), index)
        for index in range(config.num_hidden_layers)
    )
    return config.with_layers(list(repeats)), list(repeats.values())
