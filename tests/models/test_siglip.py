import pytest
import torch
import transformers
from transformers import SiglipConfig, SiglipModel, SiglipVisionConfig, SiglipVisionModel

from tests.models.oracle import Oracle, assert_pretrained_matches, layouts, photograph

ENCODER = {"intermediate_size": 27, "num_hidden_layers": 2}
VISION = ENCODER | {"hidden_size": 40, "num_attention_heads": 5, "image_size": 22, "patch_size": 4}
TEXT = ENCODER | {
    "hidden_size": 24,
    "num_attention_heads": 3,
    "projection_size": 40,
    "vocab_size": 31,
    "max_position_embeddings": 9,
    "bos_token_id": None,
    "eos_token_id": None,
}


def batch(height=22, width=22):
    generator = torch.Generator().manual_seed(0)
    return {
        "pixel_values": torch.randn(3, 3, height, width, generator=generator),
        "input_ids": torch.randint(31, (3, 7), generator=generator),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4], [1]])).long(),
    }


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return Oracle(SiglipVisionModel(SiglipVisionConfig(**VISION)), tmp_path_factory)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    config = SiglipConfig(vision_config=VISION, text_config=TEXT)
    return Oracle(SiglipModel(config), tmp_path_factory)


@layouts
def test_vision_model_matches(vision, layout):
    vision.assert_matches(layout, pixel_values=batch()["pixel_values"])


@layouts
def test_whole_model_matches_with_padded_texts(whole, layout):
    whole.assert_matches(layout, **batch(), return_loss=True)


def test_other_image_sizes_and_text_positions(whole):
    positions = torch.tensor([[8, 0, 3, 1, 1, 5, 2]])
    whole.assert_matches({}, **batch(13, 28), position_ids=positions, interpolate_pos_encoding=True)


def test_each_tower_loads_from_the_whole_model(whole):
    inputs = batch()
    pixels = inputs.pop("pixel_values")
    ours = whole.load(architecture="SiglipVisionModel")(pixels)
    torch.testing.assert_close(ours.pooler_output, whole.model.vision_model(pixels).pooler_output)
    ours = whole.load(architecture="SiglipTextModel")(**inputs)
    torch.testing.assert_close(ours.pooler_output, whole.model.text_model(**inputs).pooler_output)


def test_a_long_text_is_refused(whole):
    with pytest.raises(ValueError, match="10 tokens, but max_position_embeddings=9"):
        whole.load()(torch.zeros(3, 10, dtype=torch.long), batch()["pixel_values"])


def test_golden(whole, golden):
    whole.assert_golden(golden, **batch())


def test_round_trips(vision, whole, tmp_path):
    vision.assert_round_trip(tmp_path / "vision", pixel_values=batch()["pixel_values"])
    whole.assert_round_trip(tmp_path / "whole", **batch())


@pytest.mark.slow
def test_pretrained_weights_match():
    name = "google/siglip-base-patch16-224"
    processor = transformers.SiglipImageProcessorPil.from_pretrained(name)
    tokenizer = transformers.TokenizersBackend.from_pretrained(name)
    texts = ["a photo of a cat", "a photo of a rocket"]
    ids = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    inputs = {"input_ids": ids, **processor(photograph(), return_tensors="pt")}
    assert_pretrained_matches(name, SiglipModel.from_pretrained(name), **inputs)
