import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.tiles import set_tile_tokens
from mindspeed_mm.testing import run_ranks
from tests.models.cache import GrowingCache
from tests.models.oracle import Oracle, layouts, run_in
from tests.stand_ins import stand_in

IMAGE, VIDEO = 36, 35
TOKEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": 34,
    "vision_end_token_id": 33,
}
TEXT = {
    "vocab_size": 37,
    "hidden_size": 72,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MROPE = {"mrope_section": [1, 3, 2]}
VISION = {
    "depth": 2,
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_heads": 3,
    "patch_size": 2,
    "window_size": 8,  # 2 x 2 tokens, so a grid of 3 x 5 has windows of 4, 2 and 1
    "fullatt_block_indexes": [1],
    "out_hidden_size": 72,
}


def prompt(rows, images=(), videos=()):
    """Return what the processor would. In `rows`, 0 is padding."""
    ids, generator = torch.tensor(rows), torch.Generator().manual_seed(0)
    kinds = (ids == IMAGE) + 2 * (ids == VIDEO)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "mm_token_type_ids": kinds}
    for pixels, name, grids in (
        ("pixel_values", "image_grid_thw", images),
        ("pixel_values_videos", "video_grid_thw", videos),
    ):
        if grids:
            inputs[name] = torch.tensor(grids)
            inputs[pixels] = torch.randn(inputs[name].prod(1).sum(), 24, generator=generator)
    return inputs


ONE_IMAGE = prompt([[5, 34, *[IMAGE] * 6, 33, 7, 9]], images=[[1, 4, 6]])
MIXED = prompt(
    [
        [5, *[IMAGE] * 15, 6, *[VIDEO] * 2, 7, 8, 9, 3],
        [0, 0, 0, 4, *[VIDEO] * 9, 8, IMAGE, IMAGE, 2, 6, 5, 0, 0, 0, 0],
    ],
    images=[[1, 6, 10], [1, 4, 2]],
    videos=[[2, 2, 2], [3, 2, 6]],
) | {"second_per_grid_ts": torch.tensor([0.4, 1.3])}
REAL = MIXED["attention_mask"].bool()
LABELS = MIXED["input_ids"].masked_fill(~REAL | (MIXED["mm_token_type_ids"] > 0), -100)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    text = TEXT | {"rope_parameters": MROPE | {"rope_type": "default", "rope_theta": 100.0}}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=VISION, **TOKEN_IDS)
    config.text_config.use_cache = False  # or transformers would not tell documents apart
    return Oracle(Qwen2_5_VLForConditionalGeneration(config), tmp_path_factory)


@layouts
def test_images_and_videos_in_a_padded_batch_match_transformers(tiny, layout):
    tiny.assert_matches(layout, keep=REAL, **MIXED)


@layouts
def test_the_loss_matches_transformers(tiny, layout):
    tiny.assert_matches(layout, **MIXED, labels=LABELS)


def test_eight_ranks(tiny):
    tiny.assert_matches({"tp": 2, "cp": 4}, **MIXED, labels=LABELS)


TEXT_IDS = torch.arange(1, 17).view(2, 8)
POSITIONS = torch.randint(20, (3, 2, 8), generator=torch.Generator().manual_seed(0))
DOCUMENTS = torch.tensor([[[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 6, 0]]])
CALLS = {
    "text": {"input_ids": TEXT_IDS},
    "one_image_token": prompt([[5, IMAGE, 7]], images=[[1, 2, 2]]),
    "video_without_times": prompt([[*[VIDEO] * 4, 7]], videos=[[2, 4, 2]]),
    "three_axis_ids": {"input_ids": TEXT_IDS, "position_ids": POSITIONS},
    "packed": {"input_ids": TEXT_IDS, "position_ids": torch.cat([DOCUMENTS, POSITIONS])},
}


@pytest.mark.parametrize("inputs", CALLS.values(), ids=CALLS)
def test_other_calls_match_transformers(tiny, inputs):
    tiny.assert_matches({"tp": 2, "cp": 2}, **inputs)


def test_recomputation(tiny):
    tiny.assert_recomputes(**ONE_IMAGE)


def _gradients(parallel, folder, save_memory):
    model = from_pretrained(folder)
    if save_memory:
        set_tile_tokens(model, 8)
        parallel.fully_shard(model)
    model(**MIXED, labels=LABELS).loss.backward()
    parallel.reduce_gradients(model)
    return full_gradients(model)


def test_fsdp_and_tiles_leave_the_gradients_as_they_are(tiny):
    expected = run_in({}, _gradients, tiny.folder, False)[0]
    assert_close(run_ranks(_gradients, tiny.folder, True, tp=2, cp=2)[0], expected)


def test_fsdp_replicas_with_text_alone_an_image_and_both_kinds(tiny):
    text, image = prompt([[5, 6, 7]]), ONE_IMAGE
    both = MIXED | {"labels": LABELS}
    tiny.assert_replicas_may_differ(*(x | {"labels": x["input_ids"]} for x in (text, image)), both)


def test_the_model_runs_on_the_fused_npu_operators(tiny):
    model = tiny.load()
    with stand_in("npu") as calls:
        fused = model(**ONE_IMAGE).logits
    operators = {"npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}
    assert {call.op for call in calls} == operators
    assert_close(fused, model(**ONE_IMAGE).logits, atol=1e-4, rtol=0)


def test_golden(tiny, golden):
    tiny.assert_golden(golden, **ONE_IMAGE)


def test_transformers_loads_the_export(tiny, tmp_path):
    tiny.assert_round_trip(tmp_path, **ONE_IMAGE)


def test_the_ids_alone_tell_where_images_and_videos_are(tiny):
    model = tiny.load()
    assert torch.equal(model(**MIXED | {"mm_token_type_ids": None})[0], model(**MIXED)[0])


def test_the_flat_config_of_the_released_models_means_the_same(tiny):
    flat = TEXT | TOKEN_IDS | {"model_type": "qwen2_5_vl", "vision_token_id": 32}
    flat |= {"rope_theta": 100.0, "rope_scaling": MROPE | {"type": "mrope"}}
    flat["vision_config"] = VISION | {"in_chans": 3, "spatial_patch_size": 2}
    nested, model = tiny.load(), from_config(flat)
    model.load_state_dict(nested.state_dict())
    assert torch.equal(model(**MIXED)[0], nested(**MIXED)[0])


@pytest.mark.parametrize("file_is_flat", [False, True])
@pytest.mark.parametrize("override_is_flat", [False, True])
def test_overrides_reach_the_decoder_in_either_form(file_is_flat, override_is_flat):
    def form(options, is_flat):
        return options if is_flat else {"text_config": options}

    text = TEXT | {"rope_scaling": MROPE, "tie_word_embeddings": True}
    config = form(text, file_is_flat) | {"model_type": "qwen2_5_vl", "vision_config": VISION}
    changes = form({"num_hidden_layers": 1, "tie_word_embeddings": False}, override_is_flat)
    model = from_config(config, overrides=changes)
    assert len(model.decoder.layers) == 1
    assert model.lm_head.weight is not model.decoder.embed_tokens.weight


def test_decoding_with_a_cache_gives_the_logits_of_one_pass(tiny):
    @torch.no_grad()
    def decode(parallel, folder):
        model, cache, ids = from_pretrained(folder), GrowingCache(), ONE_IMAGE["input_ids"][0]
        image = {name: ONE_IMAGE[name] for name in ("pixel_values", "image_grid_thw")}
        embeds = model.embed_tokens(ids)
        embeds[ids == model.image_token_id] = model.encode_images(**image)
        positions = model.prompt_positions(ids[:-1], **image)
        hidden = model.decode(embeds[:-1], positions, cache)
        last = model.decode(embeds[-1:], positions.max()[None] + 1, cache)
        return model.logits(torch.cat([hidden, last]))

    for logits in run_ranks(decode, tiny.folder, tp=2, sequence_parallel=False):
        assert_close(logits, tiny.model(**ONE_IMAGE).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_grid_thw": None}, r"24 patches, but the grids \[\] make 0"),
        ({"image_grid_thw": torch.tensor([[1, 3, 8]])}, "multiples of 2"),
        ({"pixel_values": None}, "image_grid_thw needs its pixel values"),
        ({"mm_token_type_ids": torch.zeros(1, 11).long()}, "mm_token_type_ids must be 1 just"),
        (prompt([[5, *[IMAGE] * 5]]), "5 image tokens, but the images give 6"),
        (prompt([[IMAGE, 5, *[IMAGE] * 5]]), "1 image or video tokens in a row.*makes 6"),
        ({"second_per_grid_ts": [1.0]}, "one number for each of the 0 videos"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(tiny, change, message):
    with pytest.raises(ValueError, match=message):
        tiny.load()(**ONE_IMAGE | change)
