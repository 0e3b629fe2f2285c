"""The spec of HunyuanVideo."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature

from ._model import HunyuanVideoConfig, HunyuanVideoTransformer3DModel

_PROMPT_TOKENS = 256
_LONGEST_SIDE = 2**16


def _example(sample: Sample) -> dict[str, Any]:
    config, batch = sample.config, sample.batch
    (frames, height, width), (in_time, in_space) = sample.need("video"), sample.get("vae_stride")
    latents = 1 + (frames - 1) // in_time, height // in_space, width // in_space
    grid = sample.patches(latents, config.patch)
    shape = [count * side for count, side in zip(grid, config.patch, strict=True)]
    tokens = sample.get("prompt_tokens", _PROMPT_TOKENS)
    return {
        "hidden_states": sample.floats(batch, config.in_channels, *shape),
        "timestep": sample.floats(batch),
        "encoder_hidden_states": sample.floats(batch, tokens, config.text_embed_dim),
        "encoder_attention_mask": sample.floats(batch, tokens),
        "pooled_projections": sample.floats(batch, config.pooled_projection_dim),
        "guidance": sample.floats(batch) if config.guidance_embeds else None,
    }


def _signature(config: HunyuanVideoConfig) -> Signature:
    sides = [range(side, _LONGEST_SIDE, side) for side in config.patch]
    inputs = {
        "hidden_states": Input([config.in_channels, *sides], cast=True),
        "timestep": Input([]),
        "encoder_hidden_states": Input([-1, config.text_embed_dim], cast=True),
        "encoder_attention_mask": Input([-1], "INT64", trial_value=1),
        "pooled_projections": Input([config.pooled_projection_dim], cast=True),
    }
    return Signature(inputs | ({"guidance": Input([])} if config.guidance_embeds else {}))


FAMILY = FamilySpec(
    "hunyuan_video",
    [
        ModelSpec(
            HunyuanVideoTransformer3DModel,
            example_inputs=_example,
            block_kinds=["num_refiner_layers", "num_layers", "num_single_layers"],
            signature=_signature,
        )
    ],
)
