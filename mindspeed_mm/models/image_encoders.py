"""The parts of a spec that encoders of images with learned positions share. Internal."""

from __future__ import annotations

from typing import Any

from ._sample import Sample
from ._signature import Input, Signature


def _sides(config: Any) -> tuple[int, int]:
    size = config.image_size
    return (size, size) if isinstance(size, int) else size


def example_images(sample: Sample, tower: Any = None) -> dict[str, Any]:
    tower = tower or sample.config
    pixels = sample.floats(sample.batch, tower.num_channels, *sample.get("image", _sides(tower)))
    return {"pixel_values": pixels, "interpolate_pos_encoding": True}


def image_signature(config: Any, *batch: int) -> Signature:
    # The models convert their pixels themselves.
    return Signature({"pixel_values": Input([*batch, config.num_channels, *_sides(config)])})
