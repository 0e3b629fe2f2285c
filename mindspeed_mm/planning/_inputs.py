"""A made-up micro-batch for each model family. The values are valid, so real models take it too."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unset_fake_temporarily
from mindspeed_mm.models._pretrained import PretrainedModel

Inputs = dict[str, Any]

_PROMPT_TOKENS = 512
_VAE_STRIDE = (4, 8)
_CLIP_TOKENS = 257
_EXAMPLES = {"tokens": "32768", "image": "1024x1024", "video": "81x720x1280"}


class Sample:
    """Hands out the sizes that a family asks for, and knows which ones it never did."""

    def __init__(self, name: str, model: PretrainedModel, sizes: Mapping[str, Any]) -> None:
        self.name, self.config = name, model.config
        self.dtype, self.device = model.dtype, model.device
        self.unread = dict(sizes)
        self.batch = self.unread.pop("batch")

    def get(self, size: str, default: Any = None) -> Any:
        return self.unread.pop(size, default)

    def need(self, size: str) -> Any:
        if size not in self.unread:
            raise ValueError(f"{self.name} needs a size. Pass --{size}, such as {_EXAMPLES[size]}.")
        return self.get(size)

    def floats(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=self.dtype, device=self.device)

    def ids(self, length: int) -> Tensor:
        return torch.zeros(self.batch, length, dtype=torch.long, device=self.device)


def inputs_for(sample: Sample) -> Inputs:
    """Return the keywords of the model's `forward`."""
    if sample.name not in _FAMILIES:
        raise ValueError(f"{sample.name} cannot be planned. These can: {', '.join(_FAMILIES)}.")
    inputs = _FAMILIES[sample.name](sample)
    if sample.unread:
        flags = " and ".join(f"--{size.replace('_', '-')}" for size in sample.unread)
        raise ValueError(f"{sample.name} has no use for {flags} here. Leave that out.")
    return inputs


def _whole_multiples(sizes: tuple[int, ...], step: tuple[int, ...]) -> list[int]:
    if any(size < least for size, least in zip(sizes, step, strict=True)):
        raise ValueError(f"The size {list(sizes)} holds no patch of {list(step)}. Enlarge it.")
    return [size // least for size, least in zip(sizes, step, strict=True)]


def _text(sample: Sample, image_tokens: int = 0) -> Inputs:
    ids = sample.ids(length := sample.need("tokens"))
    if image_tokens > length:
        raise ValueError(
            f"The pixels make {image_tokens} tokens, but the whole sample has {length}. "
            "Raise --tokens, which counts them too."
        )
    if image_tokens:
        ids[:, :image_tokens] = sample.config.image_token_id
    return {"input_ids": ids, "labels": ids}


def _smolvlm(sample: Sample) -> Inputs:
    tower, image = sample.config.vision_config, sample.get("image")
    if image is None:
        return _text(sample)
    side = tower.image_size
    tiles = math.prod(math.ceil(size / side) for size in image)
    tiles += tiles > 1  # the processor adds the whole image, shrunk to one tile
    tokens = tiles * (side // tower.patch_size // sample.config.scale_factor) ** 2
    pixels = sample.floats(sample.batch, tiles, tower.num_channels, side, side)
    return _text(sample, tokens) | {"pixel_values": pixels}


def _qwen2_5_vl(sample: Sample) -> Inputs:
    tower = sample.config.vision_config
    size = sample.get("video") or sample.get("image")
    if size is None:
        return _text(sample)
    # A video costs what an image with that many frames does.
    frames = math.ceil(math.prod(size[:-2]) / tower.temporal_patch_size)
    merge = tower.spatial_merge_size
    rows, columns = _whole_multiples(size[-2:], (merge * tower.patch_size,) * 2)
    tokens = frames * rows * columns
    with unset_fake_temporarily():
        grids = torch.tensor([[frames, merge * rows, merge * columns]] * sample.batch)
    values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    inputs = _text(sample, tokens)
    return inputs | {
        "pixel_values": sample.floats(sample.batch * tokens * merge**2, values),
        "image_grid_thw": grids,
        "position_ids": inputs["input_ids"].expand(3, -1, -1),
    }


def _image(sample: Sample, tower: Any = None) -> Inputs:
    tower = tower or sample.config
    usual = (tower.image_size,) * 2 if isinstance(tower.image_size, int) else tower.image_size
    pixels = sample.floats(sample.batch, tower.num_channels, *sample.get("image", usual))
    return {"pixel_values": pixels, "interpolate_pos_encoding": True}


def _caption(sample: Sample, tower: Any = None) -> Inputs:
    usual = (tower or sample.config).max_position_embeddings
    return {"input_ids": sample.ids(sample.get("tokens", usual))}


def _siglip(sample: Sample) -> Inputs:
    image = _image(sample, sample.config.vision_config)
    return image | _caption(sample, sample.config.text_config) | {"return_loss": True}


def _wan(sample: Sample) -> Inputs:
    config, batch = sample.config, sample.batch
    (frames, *sides), (in_time, in_space) = (
        sample.need("video"),
        sample.get("vae_stride", _VAE_STRIDE),
    )
    latents = (1 + (frames - 1) // in_time, *(side // in_space for side in sides))
    grid = _whole_multiples(latents, config.patch_size)
    shape = [count * size for count, size in zip(grid, config.patch_size, strict=True)]
    prompt = sample.get("prompt_tokens", _PROMPT_TOKENS)
    inputs = {
        "hidden_states": sample.floats(batch, config.in_channels, *shape),
        "timestep": sample.floats(batch).float(),
        "encoder_hidden_states": sample.floats(batch, prompt, config.text_dim),
    }
    if config.image_dim is not None:
        both = config.pos_embed_seq_len  # of a first and a last frame
        images = (batch, _CLIP_TOKENS) if both is None else (2 * batch, both // 2)
        inputs["encoder_hidden_states_image"] = sample.floats(*images, config.image_dim)
    return inputs


def _flux(sample: Sample) -> Inputs:
    config, batch = sample.config, sample.batch
    side = 2 * sample.get("vae_stride", _VAE_STRIDE)[1]  # a token packs 2 x 2 latents
    tokens = math.prod(_whole_multiples(sample.need("image"), (side, side)))
    prompt, axes = sample.get("prompt_tokens", _PROMPT_TOKENS), len(config.axes_dims_rope)
    return {
        "hidden_states": sample.floats(batch, tokens, config.in_channels),
        "encoder_hidden_states": sample.floats(batch, prompt, config.joint_attention_dim),
        "pooled_projections": sample.floats(batch, config.pooled_projection_dim),
        "timestep": sample.floats(batch),
        "guidance": sample.floats(batch) if config.guidance_embeds else None,
        "img_ids": sample.floats(tokens, axes),
        "txt_ids": sample.floats(prompt, axes),
    }


_FAMILIES: dict[str, Callable[[Sample], Inputs]] = {
    "LlamaForCausalLM": _text,
    "Qwen2ForCausalLM": _text,
    "Qwen3ForCausalLM": _text,
    "ViTForImageClassification": _image,
    "ViTModel": _image,
    "SiglipModel": _siglip,
    "SiglipTextModel": _caption,
    "SiglipVisionModel": _image,
    "Qwen2_5_VLForConditionalGeneration": _qwen2_5_vl,
    "Idefics3ForConditionalGeneration": _smolvlm,
    "SmolVLMForConditionalGeneration": _smolvlm,
    "FluxTransformer2DModel": _flux,
    "WanTransformer3DModel": _wan,
}
