import copy

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.lora import load_adapter, save_adapter
from mindspeed_mm.models.common.tiles import set_tile_tokens
from mindspeed_mm.testing import run_ranks
from tests.inference import vision
from tests.inference.helpers import tokens_of
from tests.inference.test_images import noise
from tests.models.oracle import Oracle, layouts, run_in
from tests.models.test_qwen2_5_vl import DOCUMENTS, IMAGE, POSITIONS, TOKEN_IDS, VIDEO, prompt
from tests.serving.helpers import events, local_server
from tests.serving.test_images import QUESTION, as_text, offline_answer
from tests.stand_ins import stand_in

slow = pytest.mark.slow

TEXT = {
    "vocab_size": 37,
    "hidden_size": 20,
    "intermediate_size": 23,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "use_cache": False,  # or transformers would not tell documents apart
}
MROPE = {"rope_type": "default", "mrope_section": [4, 3, 1], "mrope_interleaved": True}
VISION = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_heads": 3,
    "patch_size": 2,
    "num_position_embeddings": 25,  # some images below have more patches a side, and some fewer
    "deepstack_visual_indexes": [0, 1],
    "out_hidden_size": 20,
}


def labelled(inputs):
    is_text = (inputs["attention_mask"] == 1) & (inputs["mm_token_type_ids"] == 0)
    follows_a_token = inputs["attention_mask"].roll(1, 1) == 1
    return inputs | {"labels": inputs["input_ids"].where(is_text & follows_a_token, -100)}


TEXT_ALONE = prompt([[5, 6, 7, 8, 9, 3, 4, 5], [4, 3, 2, 6, 7, 0, 0, 0]])  # as many labels as MIXED
ONE_IMAGE = prompt([[5, 34, *[IMAGE] * 6, 33, 7, 9]], images=[[1, 4, 6]])
STEP = [9, *[VIDEO] * 3]  # a timestamp, and the video at that time
MIXED = prompt(
    [
        [5, *[IMAGE] * 15, 6, VIDEO, 7, VIDEO, 8, 9, 3],
        [0, 0, 4, *STEP * 3, 8, IMAGE, IMAGE, 2, 6, 0, 0, 0],
    ],
    images=[[1, 6, 10], [1, 4, 2]],
    videos=[[2, 2, 2], [3, 2, 6]],
)
REAL = MIXED["attention_mask"].bool()


def original(text=(), tower=(), **options):
    text = TEXT | {"rope_parameters": MROPE | {"rope_theta": 100.0}} | dict(text)
    sections = {"text_config": text, "vision_config": VISION | dict(tower)}
    return Qwen3VLForConditionalGeneration(Qwen3VLConfig(**sections, **TOKEN_IDS, **options))


def doubled(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Oracle(original(), tmp_path_factory)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return Oracle.in_float64(original, tmp_path_factory)


@pytest.fixture(params=["float32", "float64"])
def either(request):
    """An oracle, and what casts inputs for it."""
    name, cast = ("tiny", dict) if request.param == "float32" else ("exact", doubled)
    return request.getfixturevalue(name), cast


def test_images_and_videos_in_a_padded_batch_match_transformers(exact):
    exact.assert_matches({}, **doubled(labelled(MIXED)))


@slow
@layouts
def test_the_logits_match_in_every_layout(either, layout):
    oracle, cast = either
    oracle.assert_matches(layout, keep=REAL, **cast(MIXED))


@slow
def test_without_sequence_parallelism(exact):
    exact.assert_matches({"tp": 2, "sequence_parallel": False}, **doubled(labelled(MIXED)))


@slow
@pytest.mark.parametrize(
    ("layout", "batches", "wrapper"),
    [
        pytest.param({"tp": 2, "cp": 2}, [MIXED], None, id="tp2_cp2"),
        pytest.param({"cp": 3}, [MIXED], None, id="cp3"),
        pytest.param({"cp": 2}, [MIXED, TEXT_ALONE], None, id="dp2_cp2"),
        pytest.param({"cp": 2}, [TEXT_ALONE, MIXED], "fsdp", id="dp2_cp2_fsdp"),
    ],
)
def test_transformers_reads_back_its_own_clipped_step(either, layout, batches, wrapper, tmp_path):
    oracle, cast = either
    batches = [cast(labelled(batch)) for batch in batches]
    oracle.assert_step_matches(layout, tmp_path, *batches, wrapper=wrapper)


IDS = torch.arange(1, 17).view(2, 8)
TWO_IMAGES = prompt(
    [[5, IMAGE, 7, 4, IMAGE, IMAGE, 8, 9], [3, 4, 5, IMAGE, 6, 7, 8, 9]],
    images=[[1, 2, 2], [1, 4, 2], [1, 2, 2]],
)
del TWO_IMAGES["attention_mask"]
CALLS = {
    "text": {"input_ids": IDS},
    "one_image_token": prompt([[5, IMAGE, 7]], images=[[1, 2, 2]]),
    "video_alone": prompt([[*STEP * 2, 7]], videos=[[2, 6, 2]]),
    "three_axis_ids": {"input_ids": IDS, "position_ids": POSITIONS},
    "packed_images": TWO_IMAGES | {"position_ids": torch.cat([DOCUMENTS, POSITIONS])},
}


@slow
@pytest.mark.parametrize("inputs", CALLS.values(), ids=CALLS)
def test_other_calls_match_transformers(tiny, inputs):
    tiny.assert_matches({"tp": 2, "cp": 2}, **inputs)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32000}
CONFIGS = {
    "tied": {"tie_word_embeddings": True},
    "tied_in_the_text_section_alone": {"text": {"tie_word_embeddings": True}},
    "biases": {"text": {"attention_bias": True}, "tower": {"hidden_act": "silu"}},
    "default_sections": {"text": {"rope_parameters": None}},
    "yarn": {"text": {"rope_parameters": MROPE | YARN}},
    "no_deepstack": {"tower": {"deepstack_visual_indexes": []}},
    "deepstack_everywhere": {"tower": {"deepstack_visual_indexes": [0, 1, 2]}},
    "positions_that_make_no_square": {"tower": {"num_position_embeddings": 11}},
}


@slow
@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_other_configs_match_transformers(options, tmp_path_factory):
    Oracle(original(**options), tmp_path_factory).assert_matches({}, **ONE_IMAGE)


@slow
def test_cells_of_one_patch_in_a_single_row(tmp_path_factory):
    oracle = Oracle(original(tower={"spatial_merge_size": 1}), tmp_path_factory)
    oracle.assert_matches({}, **prompt([[5, *[IMAGE] * 3, 7]], images=[[1, 1, 3]]))


def test_the_older_spelling_of_the_rotary_options_means_the_same(tiny):
    text = TEXT | {"rope_theta": 100, "rope_scaling": MROPE}
    config = {"text_config": text, "vision_config": VISION | {"model_type": "qwen3_vl"}}
    saved, model = tiny.load(), from_config(config | TOKEN_IDS | {"model_type": "qwen3_vl"})
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(**MIXED | {"mm_token_type_ids": None})[0], saved(**MIXED)[0])


def test_embeddings_may_replace_the_ids(tiny):
    model = tiny.load()
    embedded = {"input_ids": None, "inputs_embeds": model.embed_tokens(MIXED["input_ids"])}
    assert torch.equal(model(**MIXED | embedded)[0], model(**MIXED)[0])


@slow
def test_recomputation(tiny):
    tiny.assert_recomputes(**ONE_IMAGE)


@slow
def test_transformers_loads_the_export(tiny, tmp_path):
    tiny.assert_round_trip(tmp_path, **ONE_IMAGE)


def _gradients(parallel, folder, batches, trained, save_memory):
    model = from_pretrained(folder).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    if save_memory:
        set_tile_tokens(model, 8)
        model.gradient_checkpointing_enable()
        parallel.fully_shard(model)
    own = batches[parallel.dp_rank :: parallel.dp_size]
    (sum(model(**labelled(batch)).loss for batch in own) / len(own)).backward()
    parallel.reduce_gradients(model)
    return full_gradients(model)


@slow
@pytest.mark.parametrize("trained", ["", "deepstack_merger_list.1"], ids=["all", "one_merger"])
def test_fsdp_with_tiles_recomputation_and_a_replica_without_images(tiny, trained):
    arguments = tiny.folder, [TEXT_ALONE, MIXED], trained
    expected = run_in({}, _gradients, *arguments, False)[0]
    assert_close(run_ranks(_gradients, *arguments, True, dp=2, tp=2)[0], expected)


def _lora_step(parallel, folder, adapter):
    model = from_pretrained(folder)
    load_adapter(model, adapter)
    model(**labelled(MIXED)).loss.backward()
    parallel.reduce_gradients(model)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    save_adapter(model, adapter / "stepped")


@slow
def test_a_step_with_lora_is_that_of_peft(tiny, tmp_path):
    targets = ["q_proj", "down_proj", "qkv", "linear_fc1", "linear_fc2"]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(tiny.model), config)
    theirs.save_pretrained(tmp_path)
    run_ranks(_lora_step, tiny.folder, tmp_path, tp=2, cp=2)
    theirs.zero_grad()
    theirs(**labelled(MIXED)).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    ours = peft.PeftModel.from_pretrained(copy.deepcopy(tiny.model), tmp_path / "stepped")
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_model_runs_on_the_fused_npu_operators(tiny):
    model = tiny.load()
    with stand_in("npu") as calls:
        fused = model(**ONE_IMAGE).logits
    assert {"npu_fusion_attention", "npu_rotary_mul"} <= {call.op for call in calls}
    assert_close(fused, tiny.model(**ONE_IMAGE).logits, atol=1e-4, rtol=0)


def _answer(parallel, model, processor, messages):
    engine = InferenceEngine(model, processor, InferenceConfig(max_output_len=12))
    engine.add_request(prompts=[messages])
    return tokens_of(engine.complete())[0]


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2}, marks=slow)], ids=["one_device", "tp2"]
)
def test_greedy_generation_is_that_of_transformers(layout):
    model, processor = vision.qwen3()
    messages = vision.conversation({"image": noise(0)}, {"image": noise(1, 30, 12)})
    expected = vision.answer_to(model, processor, messages)
    assert all(ours == expected for ours in run_in(layout, _answer, model, processor, messages))


@slow
def test_the_server_answers_as_transformers_does():
    model, processor = vision.qwen3()
    with local_server(InferenceEngine(model, processor), chat=True) as server:
        pieces = events(server, QUESTION | {"image_input": as_text(noise(0))})
    expected = offline_answer(model, processor, noise(0))
    assert "".join(piece["text_output"] for piece in pieces) == expected


@pytest.mark.parametrize(
    ("text", "tower", "message"),
    [
        ({}, {"deepstack_visual_indexes": [1, 0]}, r"\[1, 0\] must name blocks.*rising"),
        ({}, {"deepstack_visual_indexes": [3]}, "depth=3, the last is 2"),
        ({}, {"num_position_embeddings": 0}, "needs a position grid"),
        ({}, {"out_hidden_size": 8}, "out_hidden_size=8 must be the decoder's"),
        ({"num_hidden_layers": 1}, {}, "feeds 2 layers.*num_hidden_layers=1"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, {}, "must be three counts"),
        ({"rope_parameters": {"mrope_interleaved": False}}, {}, "always interleaves"),
    ],
)
def test_a_config_that_cannot_work_is_refused(text, tower, message):
    config = {"text_config": TEXT | text, "vision_config": VISION | tower}
    with pytest.raises(ValueError, match=message):
        from_config(config | {"model_type": "qwen3_vl"})


def test_a_video_whose_step_is_torn_apart_is_refused(tiny):
    with pytest.raises(ValueError, match=r"2 image or video tokens in a row.*makes 3"):
        tiny.load()(**prompt([[*STEP, 9, VIDEO, VIDEO, 8, VIDEO]], videos=[[2, 2, 6]]))


@slow
def test_the_default_config_has_the_weights_of_transformers():
    with torch.device("meta"):
        theirs = Qwen3VLForConditionalGeneration(
            Qwen3VLConfig(vision_config={"out_hidden_size": 4096})
        )
    config = {"model_type": "qwen3_vl", "vision_config": {"out_hidden_size": 4096}}
    ours = from_config(config, device="meta")
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
