"""Every architecture has a recording. A new one needs an entry in `INPUTS`."""

from functools import partial

import pytest
import torch

from mindspeed_mm.models import from_config
from mindspeed_mm.models.registry import architectures
from tests.planning.workloads import CASES
from tests.recorded.inputs import integers, normal

IMAGE = 100  # the token
PICTURES = {"pixel_values": normal(2, 3, 64, 48), "interpolate_pos_encoding": True}


def prompts(image_tokens=0):
    """Two rows. The second is padded, and the first may hold an image."""
    ids = integers(IMAGE, 2, 13)
    ids[0, 2 : 2 + image_tokens] = IMAGE
    ids[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def labelled(inputs):
    ids = inputs["input_ids"]
    return inputs | {"labels": ids.masked_fill((ids == 0) | (ids == IMAGE), -100)}


TILE = prompts(image_tokens=1) | {"pixel_values": normal(1, 1, 3, 64, 64)}
GRID = {"pixel_values": normal(24, 1176), "image_grid_thw": torch.tensor([[1, 4, 6]])}
QWEN3_IMAGE = prompts(image_tokens=6) | GRID | {"pixel_values": normal(24, 1536)}
INPUTS = {
    "LlamaForCausalLM": prompts(),
    "Qwen2ForCausalLM": labelled(prompts()),
    "Qwen3ForCausalLM": prompts(),
    "Qwen3MoeForCausalLM": labelled(prompts()) | {"output_router_logits": True},
    "ViTForImageClassification": PICTURES | {"labels": torch.tensor([1, 0])},
    "ViTModel": PICTURES,
    "SiglipModel": PICTURES | prompts() | {"return_loss": True},
    "SiglipTextModel": prompts(),
    "SiglipVisionModel": PICTURES,
    "Qwen2_5_VLForConditionalGeneration": prompts(image_tokens=6) | GRID,
    "Qwen3VLForConditionalGeneration": QWEN3_IMAGE,
    "Qwen3VLMoeForConditionalGeneration": QWEN3_IMAGE,
    "Qwen3_5ForCausalLM": prompts(),
    "Qwen3_5MoeForCausalLM": labelled(prompts()) | {"output_router_logits": True},
    "Qwen3_5ForConditionalGeneration": labelled(QWEN3_IMAGE),
    "Qwen3_5MoeForConditionalGeneration": QWEN3_IMAGE,
    "Idefics3ForConditionalGeneration": TILE,
    "SmolVLMForConditionalGeneration": labelled(TILE),
    "FluxTransformer2DModel": {
        "hidden_states": normal(2, 13, 64),
        "encoder_hidden_states": normal(2, 7, 24),
        "pooled_projections": normal(2, 768),
        "timestep": torch.tensor([0.25, 0.875]),
        "img_ids": integers(9, 13, 3),
        "txt_ids": integers(9, 7, 3),
    },
    "QwenImageTransformer2DModel": {
        "hidden_states": normal(2, 15, 64),
        "encoder_hidden_states": normal(2, 13, 24),
        "encoder_hidden_states_mask": prompts()["attention_mask"],
        "timestep": torch.tensor([0.25, 0.875]),
        "img_shapes": [(1, 3, 5)] * 2,
    },
    "HunyuanVideoTransformer3DModel": {
        "hidden_states": normal(2, 16, 3, 2, 10),
        "timestep": torch.tensor([17, 937]),
        "encoder_hidden_states": normal(2, 13, 24),
        "encoder_attention_mask": prompts()["attention_mask"],
        "pooled_projections": normal(2, 768),
        "guidance": torch.tensor([600, 100]),
    },
    "CogVideoXTransformer3DModel": {
        "hidden_states": normal(2, 3, 16, 2, 10),
        "encoder_hidden_states": normal(2, 7, 24),
        "timestep": torch.tensor([17, 937]),
    },
    "WanTransformer3DModel": {
        "hidden_states": normal(2, 16, 3, 2, 10),
        "timestep": torch.tensor([17, 937]),
        "encoder_hidden_states": normal(2, 7, 24),
    },
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("architecture", architectures())
def test_family(golden, architecture, dtype):
    build = partial(from_config, CASES[architecture][0], architecture=architecture)
    golden.module(build, INPUTS[architecture], name=architecture, dtype=dtype, tp=2, cp=2)
