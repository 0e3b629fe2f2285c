"""Qwen3-VL with experts. What it shares with the dense model and with Qwen3-MoE is tested there."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.testing import run_ranks
from tests.models import test_qwen3_vl as dense
from tests.models.oracle import Oracle, run_in
from tests.models.test_qwen3_moe import BALANCED, EXPERTS, STEPS, assert_step
from tests.models.test_qwen3_vl import MIXED, TEXT_ALONE, TOKEN_IDS, VISION, doubled, labelled

slow = pytest.mark.slow

TEXT = dense.TEXT | EXPERTS
ACROSS_REPLICAS = [
    ({"dp": 2, "cp": 2, "ep": 4}, None),
    ({"dp": 2, "cp": 2, "ep": 4}, "ddp"),
    ({"dp": 2, "cp": 2, "ep": 4}, "overlap"),
    ({"dp": 2, "tp": 2, "ep": 4}, "meta"),
    ({"dp": 4, "ep": 2}, "ddp"),
    ({"dp": 4, "ep": 2}, "overlap"),
    ({"dp": 4, "ep": 2}, "fsdp"),
]


def original(text=(), **options):
    text = TEXT | {"rope_parameters": dense.MROPE | {"rope_theta": 100.0}} | dict(text)
    sections = {"text_config": text, "vision_config": VISION}
    config = Qwen3VLMoeConfig(**sections, **TOKEN_IDS, **options, experts_implementation="eager")
    return Qwen3VLMoeForConditionalGeneration(config)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Oracle(original(), tmp_path_factory)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return Oracle.in_float64(original, tmp_path_factory)


def test_images_and_videos_in_a_padded_batch_match_transformers(exact):
    exact.assert_matches({}, **doubled(labelled(MIXED)), **BALANCED)


@slow
@pytest.mark.parametrize(("layout", "wrapper"), STEPS + ACROSS_REPLICAS, ids=str)
def test_a_step_in_which_a_replica_has_no_image(exact, layout, wrapper, tmp_path):
    batches = [doubled(labelled(batch)) for batch in (MIXED, TEXT_ALONE, TEXT_ALONE, TEXT_ALONE)]
    assert_step(exact, layout, wrapper, batches, tmp_path)


@slow
@pytest.mark.parametrize(("layout", "wrapper"), [STEPS[0], *STEPS[2:4]], ids=str)
def test_the_same_step_in_float32(tiny, layout, wrapper, tmp_path):
    assert_step(tiny, layout, wrapper, [labelled(MIXED), labelled(TEXT_ALONE)], tmp_path)


def _gradients(parallel, folder, trained, fsdp):
    model = from_pretrained(folder).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    if fsdp:
        model.gradient_checkpointing_enable()
        parallel.fully_shard(model)
    own = [TEXT_ALONE, MIXED][parallel.dp_rank :: parallel.dp_size]
    (sum(model(**doubled(labelled(batch))).loss for batch in own) / len(own)).backward()
    parallel.reduce_gradients(model)
    return full_gradients(model)


@slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["plain", "fsdp"])
@pytest.mark.parametrize("trained", ["visual", "deepstack_merger_list.1"])
def test_a_replica_without_images_serves_the_backward_of_a_frozen_decoder(exact, trained, fsdp):
    expected = run_in({}, _gradients, exact.folder, trained, False)[0]
    actual = run_ranks(_gradients, exact.folder, trained, fsdp, dp=2, cp=2, ep=4, timeout=120)
    assert_close(actual[0], expected)


CONFIGS = {
    "loss_in_the_config": {"text": BALANCED},
    "tied": {"tie_word_embeddings": True},
    "heads_that_divide_the_width": {
        "text": {"head_dim": None, "num_attention_heads": 2, "num_key_value_heads": 1}
    },
}


@slow
@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_other_configs_match_transformers(options, tmp_path_factory):
    Oracle(original(**options), tmp_path_factory).assert_matches({}, **labelled(dense.ONE_IMAGE))


@pytest.mark.filterwarnings("error")
def test_the_keys_of_released_configs_are_known():
    text = TEXT | {"norm_topk_prob": True, "rope_scaling": dense.MROPE, "rope_theta": 5000000}
    config = {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "text_config": text | {"model_type": "qwen3_vl_moe_text", "dtype": "bfloat16"},
        "vision_config": VISION | {"model_type": "qwen3_vl_moe"},
    }
    assert from_config(config | TOKEN_IDS, device="meta").decoder.config.rope_theta == 5e6
    with pytest.raises(ValueError, match="norm_topk_prob=False is not implemented"):
        from_config(config, overrides={"text_config": {"norm_topk_prob": False}})


@slow
def test_the_default_config_has_the_weights_of_transformers():
    tower = {"vision_config": {"out_hidden_size": 2048}}
    with torch.device("meta"):
        theirs = Qwen3VLMoeForConditionalGeneration(Qwen3VLMoeConfig(**tower))
    ours = from_config({"model_type": "qwen3_vl_moe", **tower}, device="meta")
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
