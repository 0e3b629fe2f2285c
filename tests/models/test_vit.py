import pytest
import torch
import transformers
from transformers import ViTConfig, ViTForImageClassification, ViTModel

from mindspeed_mm.models import from_pretrained
from tests.models.oracle import Oracle, assert_pretrained_matches, layouts, photograph

SIZES = {
    "hidden_size": 40,
    "num_attention_heads": 5,
    "intermediate_size": 27,
    "num_hidden_layers": 2,
    "image_size": 16,
    "patch_size": 4,
}


def images(height=16, width=16):
    return torch.randn(3, 3, height, width, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    config = ViTConfig(**SIZES, qkv_bias=False, pooler_output_size=6)
    return Oracle(ViTModel(config), tmp_path_factory)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Oracle(ViTForImageClassification(ViTConfig(**SIZES, num_labels=7)), tmp_path_factory)


@layouts
def test_bare_model_matches_with_padding(bare, layout):
    mask = (torch.arange(17) < torch.tensor([[17], [9], [2]])).long()
    bare.assert_matches(layout, pixel_values=images(), attention_mask=mask)


@layouts
def test_classifier_matches(classifier, layout):
    classifier.assert_matches(layout, pixel_values=images(), labels=torch.tensor([6, 0, 3]))


def test_positions_are_interpolated_on_request(bare):
    bare.assert_matches({}, pixel_values=images(26, 12), interpolate_pos_encoding=True)
    with pytest.raises(ValueError, match=r"26 x 12.*16 x 16.*interpolate_pos_encoding"):
        bare.load()(images(26, 12))


@pytest.mark.parametrize(("count", "labels"), [(1, [0.5, -1, 2]), (2, [[1.0, 0], [1, 1], [0, 0]])])
def test_regression_and_multi_label_losses(tmp_path_factory, count, labels):
    model = ViTForImageClassification(ViTConfig(**SIZES, num_labels=count))
    oracle = Oracle(model, tmp_path_factory)
    oracle.assert_matches({}, pixel_values=images(), labels=torch.tensor(labels))


def test_recomputation(bare):
    bare.assert_recomputes(pixel_values=images())


def test_golden(bare, golden):
    bare.assert_golden(golden, pixel_values=images())


def test_round_trips(bare, classifier, tmp_path):
    bare.assert_round_trip(tmp_path / "bare", pixel_values=images())
    classifier.assert_round_trip(tmp_path / "classifier", pixel_values=images())


def test_encoder_loads_from_a_classifier(classifier):
    output = classifier.load(architecture="ViTModel")(images())
    torch.testing.assert_close(output[0], classifier.model.vit(images())[0])
    assert output.pooler_output is None


@pytest.mark.parametrize("source", ["bare", "classifier"])
def test_new_classifier_on_a_trained_encoder(source, request, tmp_path):
    oracle = request.getfixturevalue(source)
    options = {"architecture": "ViTForImageClassification", "overrides": {"num_labels": 4}}
    with pytest.raises(ValueError, match=r"classifier\.weight"):
        oracle.load(**options)
    model = oracle.load(**options, reinitialize=["classifier"])
    torch.testing.assert_close(model.vit(images())[0], oracle.model.base_model(images())[0])
    assert 0 < model.classifier.weight.std() < 1
    model.save_pretrained(tmp_path)
    again = ViTForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(again(images()).logits, model(images()).logits)


@pytest.mark.slow
def test_pretrained_weights_match():
    name = "google/vit-base-patch16-224"
    inputs = transformers.ViTImageProcessorPil.from_pretrained(name)(
        photograph(), return_tensors="pt"
    )
    assert_pretrained_matches(name, ViTForImageClassification.from_pretrained(name), **inputs)
    model = from_pretrained(name)
    assert "cat" in model.config.id2label[int(model(**inputs).logits.argmax())]
