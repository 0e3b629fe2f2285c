"""The parts of a spec that every model around a decoder needs for the planner. Internal."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

from mindspeed_mm.models import Sample

from .config import DecoderConfig, Qwen2Config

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


def shallow_decoder(config: C) -> tuple[C, list[int]]:
    """Layers with a sliding window are a kind of their own."""
    layers = (config.layer_options(index) for index in range(config.num_hidden_layers))
    is_full = (options.get("sliding_window") is None for options in layers)
    kinds = Counter("full_attention" if full else "sliding_attention" for full in is_full)
    changes: dict[str, Any] = {"num_hidden_layers": len(kinds)}
    if isinstance(config, Qwen2Config):
        changes["layer_types"] = tuple(kinds)
    return replace(config, **changes), list(kinds.values())
