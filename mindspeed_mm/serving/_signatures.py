"""The inputs of our own tensor models, so that they can be served by name alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models import PretrainedModel

from ._tensors import TensorSpec

Specs = dict[str, TensorSpec]

_WAN_IMAGE = "encoder_hidden_states_image"
_WAN_PROMPT_TOKENS = 512  # where an image model takes the prompt to begin
# Timesteps and positions stay in float32, and the image models convert their pixels themselves.
_IN_MODELS_DTYPE = {
    "hidden_states",
    "encoder_hidden_states",
    _WAN_IMAGE,
    "pooled_projections",
}


def _floats(*shape: int | range) -> TensorSpec:
    return TensorSpec("FP32", shape)


def _image(config: Any, *batch: int) -> Specs:
    size = config.image_size
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": _floats(*batch, config.num_channels, *sides)}


def _text(config: Any, *batch: int) -> Specs:
    shape: list[int | range] = [*batch, range(1, config.max_position_embeddings + 1)]
    return {"input_ids": TensorSpec("INT64", shape)}


def _mask(config: Any, *batch: int) -> Specs:
    return {"attention_mask": TensorSpec("INT64", _text(config, *batch)["input_ids"].shape, True)}


def _wan(config: Any) -> Specs:
    grid = [range(side, side * config.rope_max_seq_len + 1, side) for side in config.patch_size]
    tokens = -1 if config.added_kv_proj_dim is None else _WAN_PROMPT_TOKENS
    specs = {
        "hidden_states": _floats(config.in_channels, *grid),
        "timestep": _floats(),
        "encoder_hidden_states": _floats(tokens, config.text_dim),
    }
    if config.image_dim is not None:
        both = config.pos_embed_seq_len  # the tokens of a first and a last frame
        specs[_WAN_IMAGE] = _floats(*([-1] if both is None else [2, both // 2]), config.image_dim)
    return specs


def _flux(config: Any) -> Specs:
    axes = len(config.axes_dims_rope)
    specs = {
        "hidden_states": _floats(-1, -1, config.in_channels),
        "encoder_hidden_states": _floats(-1, -1, config.joint_attention_dim),
        "pooled_projections": _floats(-1, config.pooled_projection_dim),
        "timestep": _floats(-1),
        "img_ids": _floats(-1, axes),
        "txt_ids": _floats(-1, axes),
    }
    return specs | ({"guidance": _floats(-1)} if config.guidance_embeds else {})


def _siglip(config: Any) -> Specs:
    text = config.text_config
    return _text(text, -1) | _image(config.vision_config, -1) | _mask(text, -1)


# Each architecture's arguments, by their keywords.
_BATCHED: dict[str, Callable[[Any], Specs]] = {
    "ViTModel": _image,
    "ViTForImageClassification": _image,
    "SiglipVisionModel": _image,
    "SiglipTextModel": lambda config: _text(config) | _mask(config),
    "WanTransformer3DModel": _wan,
}
# SigLIP would score one client's texts against another's images. Flux's ids have no batch axis.
_UNBATCHED: dict[str, Callable[[Any], Specs]] = {
    "SiglipModel": _siglip,
    "FluxTransformer2DModel": _flux,
}


def known_call(
    model: Any, names: Sequence[str] | None, max_batch_size: int | None
) -> tuple[Callable[..., Any], Specs, int | None]:
    """Return a model as a function of float32 tensors, with its inputs and its batch size."""
    classes = [cls.__name__ for cls in type(model).__mro__ if issubclass(cls, PretrainedModel)]
    kind = next((name for name in classes if name in _BATCHED | _UNBATCHED), None)
    if kind is None:
        raise ValueError(
            f"The inputs of a {type(model).__name__} are not known. Describe them in inputs=, with "
            "examples or TensorSpecs, or pass a language model inside an InferenceEngine."
        )
    if max_batch_size is not None and (max_batch_size == 0) != (kind in _UNBATCHED):
        wanted = "0, as each request runs alone" if kind in _UNBATCHED else "1 or more"
        raise ValueError(f"max_batch_size={max_batch_size}, but for {kind} it must be {wanted}.")
    specs = (_BATCHED | _UNBATCHED)[kind](model.config)
    names = names or [f"input_{index}" for index in range(len(specs))]
    if len(names) != len(specs) or len(set(names)) < len(names):
        raise ValueError(f"Give one name for each of {', '.join(specs)}, not {list(names)}.")

    def forward(*tensors: Tensor | None) -> list[Tensor]:
        given: dict[str, Any] = dict(zip(specs, tensors, strict=True))
        for key in given.keys() & _IN_MODELS_DTYPE:
            given[key] = given[key].to(model.dtype)
        if _WAN_IMAGE in given:  # the model takes two frames as two rows
            given[_WAN_IMAGE] = given[_WAN_IMAGE].flatten(0, -3)
        outputs = [output for output in model(**given) if output is not None]
        return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in outputs]

    inputs = dict(zip(names, specs.values(), strict=True))
    return forward, inputs, 0 if kind in _UNBATCHED else max_batch_size
