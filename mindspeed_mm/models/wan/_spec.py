"""The spec of Wan."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature

from ._model import PROMPT_TOKENS, WanConfig, WanTransformer3DModel

_IMAGE = "encoder_hidden_states_image"
_CLIP_TOKENS = 257


def _example(sample: Sample) -> dict[str, Any]:
    config, batch = sample.config, sample.batch
    (frames, *sides), (in_time, in_space) = sample.need("video"), sample.get("vae_stride")
    latents = (1 + (frames - 1) // in_time, *(side // in_space for side in sides))
    grid = sample.patches(latents, config.patch_size)
    shape = [count * size for count, size in zip(grid, config.patch_size, strict=True)]
    inputs = {
        "hidden_states": sample.floats(batch, config.in_channels, *shape),
        "timestep": sample.floats(batch).float(),
        "encoder_hidden_states": sample.floats(batch, sample.get("prompt_tokens"), config.text_dim),
    }
    if config.image_dim is not None:
        both = config.pos_embed_seq_len  # the tokens of a first and a last frame
        images = (batch, _CLIP_TOKENS) if both is None else (2 * batch, both // 2)
        inputs[_IMAGE] = sample.floats(*images, config.image_dim)
    return inputs


def _signature(config: WanConfig) -> Signature:
    grid = [range(side, side * config.rope_max_seq_len + 1, side) for side in config.patch_size]
    tokens = -1 if config.added_kv_proj_dim is None else PROMPT_TOKENS
    inputs = {
        "hidden_states": Input([config.in_channels, *grid], cast=True),
        "timestep": Input([]),
        "encoder_hidden_states": Input([tokens, config.text_dim], cast=True),
    }
    if config.image_dim is None:
        return Signature(inputs)
    both = config.pos_embed_seq_len
    shape = [-1] if both is None else [2, both // 2]
    inputs[_IMAGE] = Input([*shape, config.image_dim], cast=True)
    return Signature(inputs, prepare=_frames_as_rows)


def _frames_as_rows(request: dict[str, Any]) -> dict[str, Any]:
    return request | {_IMAGE: request[_IMAGE].flatten(0, -3)}


FAMILY = FamilySpec(
    "wan",
    [
        ModelSpec(
            WanTransformer3DModel,
            example_inputs=_example,
            block_kinds=["num_layers"],
            signature=_signature,
        )
    ],
)
