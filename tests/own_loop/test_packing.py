"""Positions that restart separate documents in every family, with or without a mask."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_pretrained
from tests.models import test_qwen2_5_vl as qwen
from tests.models import test_smolvlm as smolvlm
from tests.models.oracle import Oracle, run_in
from tests.models.test_llama import SIZES, WINDOWS

FAMILIES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, **WINDOWS)),
    "smolvlm": lambda: hf.SmolVLMForConditionalGeneration(hf.SmolVLMConfig(**smolvlm.OPTIONS)),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLForConditionalGeneration(
        hf.Qwen2_5_VLConfig(
            text_config=qwen.TEXT | {"rope_parameters": qwen.MROPE | {"rope_type": "default"}},
            vision_config=qwen.VISION,
            **qwen.TOKEN_IDS,
        )
    ),
}

IDS = torch.randint(1, 30, (2, 9), generator=torch.Generator().manual_seed(0))
# Each token's document, counted from 1 through the batch. 0 is padding.
FULL = torch.tensor([[1, 1, 1, 1, 1, 1, 2, 2, 2], [3, 4, 4, 5, 5, 5, 5, 5, 5]])
PADDED = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0, 0], [0, 0, 3, 3, 0, 3, 0, 4, 4]])


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return {name: Oracle(build(), tmp_path_factory) for name, build in FAMILIES.items()}


def members(documents):
    return [documents == number for number in range(1, documents.max() + 1)]


def packed(documents):
    positions = torch.zeros_like(documents)
    for own in members(documents):
        positions[own] = torch.arange(own.sum())
    return {"input_ids": IDS, "position_ids": positions, "attention_mask": (documents > 0).long()}


def one_by_one(model, documents):
    return torch.cat([model(IDS[own][None]).logits[0] for own in members(documents)])


@pytest.mark.parametrize("documents", [FULL, PADDED], ids=["mask_of_ones", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_mask_leaves_documents_separate(oracles, family, documents):
    actual = oracles[family].load()(**packed(documents)).logits[documents > 0]
    assert_close(actual, one_by_one(oracles[family].model, documents), rtol=0, atol=1e-4)


@pytest.mark.parametrize("axes", [(), (3,), (4,)])
@pytest.mark.parametrize("documents", [FULL, PADDED], ids=["no_mask", "padded"])
@torch.no_grad()
def test_every_form_of_mrope_positions_packs(oracles, axes, documents):
    oracle, inputs = oracles["qwen2_5_vl"], packed(documents)
    inputs["position_ids"] = inputs["position_ids"].expand(*axes, -1, -1)
    if documents is FULL:
        del inputs["attention_mask"]
    actual = oracle.load()(**inputs).logits[documents > 0]
    assert_close(actual, one_by_one(oracle.model, documents), rtol=0, atol=1e-4)


@torch.no_grad()
def test_prompts_with_images_pack_by_their_three_positions(oracles):
    oracle, prompt = oracles["qwen2_5_vl"], qwen.ONE_IMAGE
    model = oracle.load()
    positions = model.prompt_positions(prompt["input_ids"], None, prompt["image_grid_thw"])
    twice = {name: torch.cat([x, x], dim=int(x.shape[1] == 11)) for name, x in prompt.items()}
    actual = model(**twice, position_ids=positions[:, None].repeat(1, 1, 2)).logits
    assert_close(actual, oracle.model(**prompt).logits.repeat(1, 2, 1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"cp": 2, "context_parallel_algo": "megatron_cp_algo"}],
    ids=["tp", "ring"],
)
def test_padded_documents_train_as_they_do_one_by_one(oracles, layout):
    def gradients(parallel, folder, pack):
        model = from_pretrained(folder, torch.float64)
        logits = model(**packed(PADDED)).logits[PADDED > 0] if pack else one_by_one(model, PADDED)
        generator = torch.Generator().manual_seed(0)
        logits.backward(torch.randn(logits.shape, generator=generator).double())
        parallel.reduce_gradients(model)
        return full_gradients(model)

    [expected] = run_in({}, gradients, oracles["qwen2"].folder, False)
    for actual in run_in(layout, gradients, oracles["qwen2"].folder, True):
        assert_close(actual, expected, rtol=0, atol=1e-9)


REAL = (PADDED > 0).long()
NOT_PACKED = {
    "padding_is_skipped": (REAL.cumsum(1) - 1).masked_fill(REAL == 0, 1),
    "padding_is_counted": torch.arange(9)[None],
    "positions_skip": 3 * torch.arange(9)[None],
}


@pytest.mark.parametrize("positions", NOT_PACKED.values(), ids=NOT_PACKED)
@torch.no_grad()
def test_padding_starts_no_document(oracles, positions):
    oracle, inputs = oracles["llama"], {"attention_mask": REAL, "position_ids": positions}
    actual, expected = (m(IDS, **inputs).logits[PADDED > 0] for m in (oracle.load(), oracle.model))
    assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("repeated", [lambda p: p // 2, lambda p: p.clamp(max=3), torch.zeros_like])
@torch.no_grad()
def test_positions_that_repeat_under_a_mask_start_no_document(oracles, repeated):
    oracle, positions = oracles["llama"], repeated(torch.arange(IDS.shape[1])).expand_as(IDS)
    inputs = {"attention_mask": torch.ones_like(IDS), "position_ids": positions}
    actual, expected = (m(IDS, **inputs).logits for m in (oracle.load(), oracle.model))
    assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_compiled_model_takes_padding_and_refuses_packing(oracles):
    model = oracles["llama"].load()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    positions = NOT_PACKED["padding_is_skipped"]
    assert_close(compiled(IDS, REAL, positions).logits, model(IDS, REAL, positions).logits)
    with pytest.raises(RuntimeError, match="Packed documents"):
        compiled(IDS, REAL, packed(PADDED)["position_ids"])
