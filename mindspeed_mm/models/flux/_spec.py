"""The spec of Flux."""

from __future__ import annotations

import math
from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature

from ._model import FluxConfig, FluxTransformer2DModel


def _example(sample: Sample) -> dict[str, Any]:
    config, batch = sample.config, sample.batch
    side = 2 * sample.get("vae_stride")[1]  # a token packs 2 x 2 latents
    tokens = math.prod(sample.patches(sample.need("image"), (side, side)))
    prompt, axes = sample.get("prompt_tokens"), len(config.axes_dims_rope)
    return {
        "hidden_states": sample.floats(batch, tokens, config.in_channels),
        "encoder_hidden_states": sample.floats(batch, prompt, config.joint_attention_dim),
        "pooled_projections": sample.floats(batch, config.pooled_projection_dim),
        "timestep": sample.floats(batch),
        "guidance": sample.floats(batch) if config.guidance_embeds else None,
        "img_ids": sample.floats(tokens, axes),
        "txt_ids": sample.floats(prompt, axes),
    }


def _signature(config: FluxConfig) -> Signature:
    axes = len(config.axes_dims_rope)
    inputs = {
        "hidden_states": Input([-1, -1, config.in_channels], cast=True),
        "encoder_hidden_states": Input([-1, -1, config.joint_attention_dim], cast=True),
        "pooled_projections": Input([-1, config.pooled_projection_dim], cast=True),
        "timestep": Input([-1]),
        "img_ids": Input([-1, axes]),
        "txt_ids": Input([-1, axes]),
    }
    if config.guidance_embeds:
        inputs["guidance"] = Input([-1])
    return Signature(inputs, batched=False)  # the ids have no batch axis


FAMILY = FamilySpec(
    "flux",
    [
        ModelSpec(
            FluxTransformer2DModel,
            example_inputs=_example,
            block_kinds=["num_layers", "num_single_layers"],
            signature=_signature,
        )
    ],
)
