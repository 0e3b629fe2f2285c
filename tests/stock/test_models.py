"""Tiny stock models equal their untouched copies on three ranks."""

import diffusers.models
import pytest

from tests.stock import diffusers_transformers, diffusers_vaes, table, transformers_models

SAMPLE = [
    "WanTransformer3DModel",
    "FluxTransformer2DModel",
    "AutoencoderKL",
    "LlamaForCausalLM",  # padded
    "WhisperForConditionalGeneration",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_model_equals_its_copy_without_a_gather_in_a_block(name):
    report = table.check(name)
    assert report.sharded_modules
    assert report.gathers_in_blocks == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "ours"),
    [("transformers", diffusers_transformers), ("autoencoders", diffusers_vaes)],
    ids=["transformers", "autoencoders"],
)
def test_every_class_of_diffusers_is_tried_or_left_out(package, ours):
    exported = [
        name
        for module, names in diffusers.models._import_structure.items()
        if module.startswith(f"{package}.")
        for name in names
    ]
    assert sorted([*ours.CASES, *ours.LEFT_OUT]) == sorted(exported)


@pytest.mark.slow
def test_all_models_equal_their_copies_as_the_manual_says():
    """One test, so that two workers do not both run the sweep."""
    results = table.sweep()

    assert {name: result.error for name, result in results.items() if result.error} == {}
    sharded = {name for name, result in results.items() if result.report.sharded_modules}
    assert len(sharded & diffusers_transformers.CASES.keys()) >= 57
    assert len(sharded & diffusers_vaes.CASES.keys()) >= 13
    architectures = {name.partition(",")[0] for name in sharded & transformers_models.CASES.keys()}
    assert len(architectures) >= 25
    assert sum(results[name].stays_sharded for name in diffusers_transformers.CASES) >= 50
    assert table.PAGE.read_text() == table.page(results), "Run `python -m tests.stock.table`."
