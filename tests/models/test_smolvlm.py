import pytest
import torch
import transformers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    SmolVLMConfig,
    SmolVLMForConditionalGeneration,
)

from mindspeed_mm.models import from_pretrained
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle, assert_pretrained_matches, layouts, photograph

IMAGE = 36
OPTIONS = {
    "vision_config": {
        "hidden_size": 20,
        "num_attention_heads": 5,
        "intermediate_size": 27,
        "num_hidden_layers": 2,
        "image_size": 24,
        "patch_size": 4,
    },
    "text_config": {
        "model_type": "llama",
        "vocab_size": 37,
        "hidden_size": 72,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 29,
        "num_hidden_layers": 2,
        "pad_token_id": 0,
    },
    "scale_factor": 3,
    "image_token_id": IMAGE,
    "pad_token_id": 0,
}


def batch():
    """Two prompts, the second padded. They have two tiles and one, of which two are padded."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, IMAGE, (2, 19), generator=generator)
    ids[0, 1:5] = ids[0, 8:12] = ids[1, 3:7] = IMAGE
    ids[1, 13:] = 0
    real = torch.ones(2, 2, 24, 24, dtype=torch.bool)
    real[0, 1, 18:] = real[1, 0, :, 9:] = real[1, 1] = False
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "pixel_values": torch.randn(2, 2, 3, 24, 24, generator=generator) * real[:, :, None],
        "pixel_attention_mask": real,
    }


def labelled():
    inputs = batch()
    ids = inputs["input_ids"]
    return inputs | {"labels": ids.masked_fill((ids == 0) | (ids == IMAGE), -100)}


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return Oracle(Idefics3ForConditionalGeneration(Idefics3Config(**OPTIONS)), tmp_path_factory)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    config = SmolVLMConfig(**OPTIONS, tie_word_embeddings=True)
    return Oracle(SmolVLMForConditionalGeneration(config), tmp_path_factory)


@layouts
def test_logits_match(idefics, layout):
    idefics.assert_matches(layout, keep=batch()["attention_mask"].bool(), **batch())


@layouts
def test_loss_matches_with_a_tied_head(smolvlm, layout):
    smolvlm.assert_matches(layout, **labelled())


def test_on_eight_ranks(smolvlm):
    smolvlm.assert_matches({"tp": 2, "cp": 4}, **labelled())


def test_text_alone_and_embeddings(idefics):
    inputs = batch()
    ids = inputs.pop("input_ids")
    idefics.assert_matches({}, input_ids=ids[:1])
    embeddings = idefics.model.get_input_embeddings()(ids).detach()
    idefics.assert_matches({}, keep=ids != 0, inputs_embeds=embeddings, **inputs)


@pytest.mark.parametrize("side", [6, 27])
def test_positions_of_every_width_of_tile(tmp_path_factory, side):
    vision = OPTIONS["vision_config"] | {"image_size": side, "patch_size": 1}
    config = Idefics3Config(**OPTIONS | {"vision_config": vision | {"num_hidden_layers": 0}})
    oracle = Oracle(Idefics3ForConditionalGeneration(config), tmp_path_factory)
    real = torch.ones(side, side, dtype=torch.bool).tril()[None, :, None].repeat(1, 1, side, 1)
    pixels = torch.ones(1, side, 3, side, side)
    expected = torch.cat(oracle.model.get_image_features(pixels, real).pooler_output)
    torch.testing.assert_close(oracle.load().encode_images(pixels, real), expected)


def test_padding_alone_gives_the_tower_zero_gradients(idefics):
    model, ids = idefics.load(), torch.tensor([[4, 5, 6]])
    loss = model(ids, pixel_values=torch.zeros(1, 1, 3, 24, 24), labels=ids).loss
    torch.testing.assert_close(loss, idefics.model(ids, labels=ids).loss)
    loss.backward()
    assert not any(p.grad.any() for p in model.vision_model.parameters())


def test_an_fsdp_replica_may_have_text_alone(smolvlm):
    ids = torch.tensor([[4, 5, 6]])
    smolvlm.assert_replicas_may_differ({"input_ids": ids, "labels": ids}, labelled(), tp=2)


def test_truncated_image_tokens_raise_on_every_rank(idefics):
    def call(parallel, folder, inputs):
        inputs["input_ids"][1, 6] = 1
        with pytest.raises(ValueError, match="11 image tokens, but the images give 12"):
            from_pretrained(folder)(**inputs)

    run_ranks(call, idefics.folder, batch(), tp=2, cp=2)


def test_recomputation(smolvlm):
    smolvlm.assert_recomputes(**labelled())


def test_golden(smolvlm, golden):
    smolvlm.assert_golden(golden, **{name: x[:1] for name, x in batch().items()})


def test_round_trips(idefics, smolvlm, tmp_path):
    idefics.assert_round_trip(tmp_path / "idefics", **batch())
    smolvlm.assert_round_trip(tmp_path / "smolvlm", **batch())


@pytest.mark.slow
def test_pretrained_weights_match():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Which animal is this?"}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[photograph()], return_tensors="pt")
    assert inputs.pixel_values.shape == (1, 1, 3, 512, 512)
    oracle = Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    assert_pretrained_matches(name, oracle, **inputs)
