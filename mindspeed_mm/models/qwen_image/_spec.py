"""The spec of Qwen-Image."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.models import FamilySpec, Input, ModelSpec, Sample, Signature

from ._model import QwenImageConfig, QwenImageTransformer2DModel


def _example(sample: Sample) -> dict[str, Any]:
    config, batch = sample.config, sample.batch
    side = config.patch_size * sample.get("vae_stride")[1]
    rows, columns = sample.patches(sample.need("image"), (side, side))
    prompt = sample.floats(batch, sample.get("prompt_tokens"), config.joint_attention_dim)
    return {
        "hidden_states": sample.floats(batch, rows * columns, config.in_channels),
        "encoder_hidden_states": prompt,
        "timestep": sample.floats(batch),
        "img_shapes": [(1, rows, columns)] * batch,
        "additional_t_cond": sample.ids(1)[:, 0] if config.use_additional_t_cond else None,
    }


def _signature(config: QwenImageConfig) -> Signature:
    inputs = {
        "hidden_states": Input([-1, -1, config.in_channels], cast=True),
        "encoder_hidden_states": Input([-1, -1, config.joint_attention_dim], cast=True),
        "timestep": Input([-1]),
        "img_shapes": Input([-1, 3], "INT64", trial_value=1),
        "encoder_hidden_states_mask": Input([-1, -1], "INT64", optional=True),
    }
    if config.use_additional_t_cond:
        inputs["additional_t_cond"] = Input([-1], "INT64")
    # Two requests with equally many tokens may still differ in their images' shapes.
    return Signature(inputs, batched=False, prepare=_shapes_as_lists)


def _shapes_as_lists(request: dict[str, Any]) -> dict[str, Any]:
    return request | {"img_shapes": [request["img_shapes"].tolist()]}


FAMILY = FamilySpec(
    "qwen_image",
    [
        ModelSpec(
            QwenImageTransformer2DModel,
            example_inputs=_example,
            block_kinds=["num_layers"],
            signature=_signature,
        )
    ],
)
