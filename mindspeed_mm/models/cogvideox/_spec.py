"""The spec of CogVideoX."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature

from ._config import CogVideoXConfig
from ._model import CogVideoXTransformer3DModel
from ._rotary import with_rotary_table

_LONGEST_SIDE = 2**16


def _example(sample: Sample) -> dict[str, Any]:
    config, batch = sample.config, sample.batch
    (frames, *sides), (in_time, in_space) = sample.need("video"), sample.get("vae_stride")
    # The pipelines pad the latent frames to whole patches.
    length = math.ceil((1 + (frames - 1) // in_time) / config.patch[0])
    grid = [length, *sample.patches(sides, [in_space * config.patch_size] * 2)]
    frames, height, width = (count * side for count, side in zip(grid, config.patch, strict=True))
    tokens = sample.get("prompt_tokens", config.max_text_seq_length)
    inputs: dict[str, Any] = {
        "hidden_states": sample.floats(batch, frames, config.in_channels, height, width),
        "encoder_hidden_states": sample.floats(batch, tokens, config.text_embed_dim),
        "timestep": sample.floats(batch),
        "ofs": sample.floats(1) if config.ofs_embed_dim else None,
    }
    if config.use_rotary_positional_embeddings:
        table = sample.floats(2, math.prod(grid), config.attention_head_dim)
        inputs["image_rotary_emb"] = table.float().unbind()
    return inputs


def _signature(config: CogVideoXConfig) -> Signature:
    sides: list[int | range] = [range(side, _LONGEST_SIDE, side) for side in config.patch]
    tokens = -1
    if config.use_learned_positional_embeddings:
        sides[1:], tokens = [config.sample_height, config.sample_width], config.max_text_seq_length
    inputs = {
        "hidden_states": Input([sides[0], config.in_channels, *sides[1:]], cast=True),
        "encoder_hidden_states": Input([tokens, config.text_embed_dim], cast=True),
        "timestep": Input([]),
    }
    if config.ofs_embed_dim:
        inputs["ofs"] = Input([])
    if not config.use_rotary_positional_embeddings:
        return Signature(inputs)
    return Signature(inputs, prepare=partial(with_rotary_table, config))


FAMILY = FamilySpec(
    "cogvideox",
    [
        ModelSpec(
            CogVideoXTransformer3DModel,
            example_inputs=_example,
            block_kinds=["num_layers"],
            signature=_signature,
        )
    ],
)
