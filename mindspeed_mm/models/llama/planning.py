"""The parts of a spec that every model around a decoder needs for the planner. Internal."""

from __future__ import annotations

import math
from collections import defaultdict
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

    Memory peaks in the last layer of some kind. So that all earlier layers count there, a layer
    stands only for others on the same side of each such last layer.

    Args:
        kept: how many of the first layers stand for themselves alone.
    """
    layers = range(config.num_hidden_layers)
    kinds = [(min(index, kept), repr(config.layer_options(index))) for index in layers]
    last_layers = {kind: index for index, kind in enumerate(kinds)}.values()
    alike = defaultdict(list)
    for index, kind in enumerate(kinds):
        alike[kind, sum(last < index for last in last_layers)].append(index)
    groups = sorted(alike.values(), key=max)
    return config.with_layers([max(group) for group in groups]), [len(group) for group in groups]
