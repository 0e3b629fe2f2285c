"""Each family trains on the real torch_npu, and no block makes the host wait for the device."""

import pytest
import torch

from mindspeed_mm import backends
from mindspeed_mm.models import Blocks, from_config
from mindspeed_mm.models.registry import architectures
from tests.dry_run import counting, mark, real_integers, run_dry
from tests.planning.workloads import CASES

LAYOUTS = {"one_device": {}, "tp2_cp2": {"tp": 2, "cp": 2}}
IMAGE = 100  # the token


def floats(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def text(image_tokens=0):
    """Two rows. The second is padded, and the first may hold an image."""
    ids = torch.randint(1, IMAGE, (2, 24))
    ids[0, 2 : 2 + image_tokens] = IMAGE
    ids[1, 17:] = 0
    labels = ids.masked_fill((ids == 0) | (ids == IMAGE), -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def packed_text():
    ids, positions = torch.randint(IMAGE, (1, 24)), torch.cat([torch.arange(9), torch.arange(15)])
    return {"input_ids": ids, "position_ids": positions[None], "labels": ids}


def image():
    """Of another size than the positions were learned for."""
    return {"pixel_values": floats(2, 3, 64, 48), "interpolate_pos_encoding": True}


def caption():
    return {name: x for name, x in text().items() if name != "labels"}


def tiles():
    pixels = floats(2, 1, 3, 64, 64)
    pixels[1] = 0  # a tile that is only padding
    return text(image_tokens=1) | {"pixel_values": pixels}


def grid(values_per_patch):
    patches = floats(60, values_per_patch)
    image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 6, 10]])}
    return text(image_tokens=15) | image


BATCHES = {
    "LlamaForCausalLM": text,
    "Qwen2ForCausalLM": text,
    "Qwen3ForCausalLM": packed_text,
    "Qwen3MoeForCausalLM": lambda: text() | {"output_router_logits": True},
    "ViTForImageClassification": lambda: image() | {"labels": torch.tensor([1, 0])},
    "ViTModel": image,
    "SiglipModel": lambda: image() | caption() | {"return_loss": True},
    "SiglipTextModel": caption,
    "SiglipVisionModel": image,
    "Qwen2_5_VLForConditionalGeneration": lambda: grid(1176),
    "Qwen3VLForConditionalGeneration": lambda: grid(1536),
    "Qwen3VLMoeForConditionalGeneration": lambda: grid(1536),
    "Qwen3_5ForCausalLM": packed_text,
    "Qwen3_5MoeForCausalLM": lambda: text() | {"output_router_logits": True},
    "Qwen3_5ForConditionalGeneration": lambda: grid(1536),
    "Qwen3_5MoeForConditionalGeneration": lambda: grid(1536),
    "Idefics3ForConditionalGeneration": tiles,
    "SmolVLMForConditionalGeneration": tiles,
    "FluxTransformer2DModel": lambda: {
        "hidden_states": floats(2, 32, 64),
        "encoder_hidden_states": floats(2, 8, 24),
        "pooled_projections": floats(2, 768),
        "timestep": torch.rand(2),
        "img_ids": floats(32, 3),
        "txt_ids": floats(8, 3),
    },
    "QwenImageTransformer2DModel": lambda: {
        "hidden_states": floats(2, 32, 64),
        "encoder_hidden_states": floats(2, 24, 24),
        "encoder_hidden_states_mask": text()["attention_mask"],
        "timestep": torch.rand(2),
        "img_shapes": [(1, 4, 8)] * 2,
    },
    "HunyuanVideoTransformer3DModel": lambda: {
        "hidden_states": floats(2, 16, 2, 8, 8),
        "timestep": torch.tensor([17, 930]),
        "encoder_hidden_states": floats(2, 24, 24),
        "encoder_attention_mask": text()["attention_mask"],
        "pooled_projections": floats(2, 768),
        "guidance": torch.tensor([6000.0, 1000.0]),
    },
    "CogVideoXTransformer3DModel": lambda: {
        "hidden_states": floats(2, 2, 16, 8, 8),
        "encoder_hidden_states": floats(2, 8, 24),
        "timestep": torch.tensor([17, 930]),
        "image_rotary_emb": (torch.rand(32, 16), torch.rand(32, 16)),
    },
    "WanTransformer3DModel": lambda: {
        "hidden_states": floats(2, 16, 2, 8, 8),
        "timestep": torch.tensor([17, 930]),
        "encoder_hidden_states": floats(2, 8, 24),
    },
}
IMAGE_TO_VIDEO = {
    "HunyuanVideoTransformer3DModel": {"image_condition_type": "token_replace"},
    "CogVideoXTransformer3DModel": {
        "use_rotary_positional_embeddings": True,
        "use_learned_positional_embeddings": True,
        "sample_frames": 5,
        "sample_height": 8,
        "sample_width": 8,
        "max_text_seq_length": 8,
    },
}


def mark_blocks(model):
    for block in (b for stack in model.modules() if isinstance(stack, Blocks) for b in stack):
        block.register_forward_pre_hook(lambda *_: mark("enter"))
        block.register_forward_hook(lambda *_: mark("leave"))
        block.register_full_backward_pre_hook(lambda *_: mark("enter"))
        block.register_full_backward_hook(lambda *_: mark("leave"))


def calls_in_blocks(counts):
    depth = 0
    for call in counts.calls:
        if call.kind == "mark":
            depth += 1 if call.name == "enter" else -1
        elif depth:
            yield call
    assert depth == 0


def train(parallel, architecture, options):
    backends.forbid_fallback()
    model = from_config(
        CASES[architecture][0] | options, torch.bfloat16, architecture=architecture
    ).train()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = BATCHES[architecture]()
    batch = {k: x.to(parallel.device) if torch.is_tensor(x) else x for k, x in batch.items()}
    mark_blocks(model)
    with counting() as counts:
        with real_integers():
            output = model(**batch)[0]
        output.float().square().mean().backward()
        parallel.clip_grad_norm_(model, 1.0)
        optimizer.step()
    return counts


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
@pytest.mark.parametrize("architecture", architectures())
def test_a_step_stays_on_the_device(architecture, layout):
    assert_stays_on_the_device(architecture, {}, layout)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", IMAGE_TO_VIDEO)
def test_image_to_video_stays_on_the_device(architecture):
    assert_stays_on_the_device(architecture, IMAGE_TO_VIDEO[architecture], {})


def assert_stays_on_the_device(architecture, options, layout):
    for counts in run_dry(train, architecture, options, **layout):
        assert counts.fallbacks == []
        in_blocks = list(calls_in_blocks(counts))
        assert [call for call in in_blocks if call.kind == "device wait"] == []
        names = [call.name for call in in_blocks]
        assert any("FlashAttention" in name and "Grad" in name for name in names)
        assert any(name.startswith("Hccl") for name in names) == bool(layout)
