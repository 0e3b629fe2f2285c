"""The four models of Qwen3.5 compute what those of transformers do."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_pretrained
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import FLOAT64_TOLERANCE, LAYOUTS, OnlyFloat64, Oracle, run_in
from tests.models.qwen3_5_configs import BUILDERS, ROPE, dense_text, dense_vision
from tests.models.test_qwen2_5_vl import POSITIONS
from tests.models.test_qwen3_moe import BALANCED, IDS, MASK, PADDED, SHORTER, labelled
from tests.models.test_qwen3_vl import MIXED, ONE_IMAGE, TEXT_ALONE, YARN, doubled
from tests.models.test_qwen3_vl import labelled as labelled_media
from tests.stand_ins import stand_in

slow = pytest.mark.slow
models = pytest.mark.parametrize("name", BUILDERS)

EXACT = {"rtol": FLOAT64_TOLERANCE, "atol": FLOAT64_TOLERANCE}
TIMEOUT = {"timeout": 120}


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """Return the oracle in float64 of each name in `BUILDERS`."""
    return cache(lambda name: Oracle.in_float64(BUILDERS[name], tmp_path_factory))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Oracle(dense_vision(), tmp_path_factory)


def batches_for(name):
    """In the first, a row is padded on both sides. With a tower, only the first has pixels."""
    batches = [PADDED, SHORTER]
    if name.endswith("vision"):
        batches = [doubled(labelled_media(batch)) for batch in (MIXED, TEXT_ALONE)]
    return [batch | BALANCED for batch in batches] if name.startswith("moe") else batches


def assert_step(oracle, name, layout, folder, wrapper=None):
    layout = layout | TIMEOUT
    batches = batches_for(name)[: layout.pop("dp", 1)]
    oracle.assert_step_matches(layout, folder, *batches, wrapper=wrapper)


@models
def test_the_loss_of_a_padded_batch_matches_transformers(exact, name):
    exact(name).assert_matches({}, **batches_for(name)[0])


def test_a_step_with_every_kind_of_layer(exact, tmp_path):
    assert_step(exact("moe_vision"), "moe_vision", {"tp": 2, "cp": 2, "ep": 4}, tmp_path)


STEPS = {"cp4": {"cp": 4}, "dp2_tp2": {"dp": 2, "tp": 2}, "tp2_cp2": {"tp": 2, "cp": 2}}


@slow
@models
@pytest.mark.parametrize("layout", STEPS.values(), ids=STEPS)
def test_transformers_reads_back_its_own_clipped_step(exact, name, layout, tmp_path):
    assert_step(exact(name), name, layout, tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "layout", "wrapper"),
    [
        ("dense_text", {"dp": 2, "cp": 2}, "fsdp"),
        ("dense_text", {"dp": 2, "tp": 2, "sequence_parallel": False}, "ddp"),
        ("dense_text", {"tp": 2, "cp": 2, "schedule": Schedule(overlap=True)}, "overlap"),
        ("dense_vision", {"dp": 2, "tp": 2}, "meta"),
        ("moe_text", {"cp": 4, "ep": 4}, None),
        ("moe_text", {"dp": 2, "tp": 2, "ep": 4}, "fsdp"),
        ("moe_vision", {"dp": 2, "cp": 2, "ep": 2}, "meta"),
    ],
    ids=str,
)
def test_the_step_with_wrappers_or_sharded_experts(exact, name, layout, wrapper, tmp_path):
    assert_step(exact(name), name, layout, tmp_path, wrapper)


@slow
@pytest.mark.parametrize("layout", ["ring3", "hybrid4"])
def test_the_logits_match_under_the_ring(exact, layout):
    real = MIXED["attention_mask"].bool()
    exact("dense_vision").assert_matches(LAYOUTS[layout] | TIMEOUT, keep=real, **doubled(MIXED))


@slow
@pytest.mark.device
def test_the_loss_matches_in_float32(tmp_path_factory):
    """With the usual epsilon, the norm of a head near zero magnifies either side's rounding."""
    oracle = Oracle(dense_vision(text={"rms_norm_eps": 0.01}), tmp_path_factory)
    oracle.assert_matches(STEPS["tp2_cp2"] | TIMEOUT, **labelled_media(MIXED))


LONG = torch.randint(1, 33, (2, 150), generator=torch.Generator().manual_seed(0))
CALLS = {
    "several_chunks": {"input_ids": LONG},
    "one_token": {"input_ids": IDS[:1, :1]},
    "three_axis_ids": {"input_ids": LONG[:, :8], "position_ids": POSITIONS},
    "padding_in_the_middle": labelled([[5, 9, 0, 0, 7, 3, 12]]),
}


@pytest.mark.parametrize("inputs", CALLS.values(), ids=CALLS)
def test_other_calls_match_transformers(exact, inputs):
    exact("dense_text").assert_matches({}, **inputs)


CONFIGS = {
    "defaults": {"layer_types": None, "num_hidden_layers": 4, "rope_parameters": None},
    "interval": {"layer_types": None, "full_attention_interval": 2},
    "no_attention": {"layer_types": ["linear_attention"] * 3, "use_cache": False},
    "biases_and_a_tie": {"attention_bias": True, "tie_word_embeddings": True},
    "other_delta_net": {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 3},
    "epsilon": {"rms_norm_eps": 0.01},
    "whole_heads_rotate": {"rope_parameters": None, "partial_rotary_factor": 1.0},
    "yarn": {"rope_parameters": ROPE | YARN, "max_position_embeddings": 128000},
}


@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_other_configs_match_transformers(options, tmp_path_factory):
    oracle = Oracle.in_float64(lambda: dense_text(**options), tmp_path_factory)
    oracle.assert_matches({}, **CALLS["three_axis_ids"])


@torch.no_grad()
def _greedy(model, inputs, steps=5):
    for _ in range(steps):
        new = model(**inputs).logits[:, -1:].argmax(-1) % 33  # no placeholders
        tails = {"input_ids": new, "attention_mask": new * 0 + 1, "mm_token_type_ids": new * 0}
        inputs = {k: torch.cat([x, tails[k]], 1) if k in tails else x for k, x in inputs.items()}
    return inputs["input_ids"]


def _our_greedy(parallel, folder, inputs):
    return _greedy(from_pretrained(folder), inputs)


@slow
@models
@pytest.mark.parametrize("layout", STEPS.values(), ids=STEPS)
def test_greedy_tokens_are_those_of_transformers(exact, name, layout):
    inputs = {"input_ids": IDS[:, :7], "attention_mask": MASK[:, :7]}
    if name.endswith("vision"):
        inputs = doubled(MIXED) | {k: x[:, :-3] for k, x in MIXED.items() if x.shape[1] == 23}
    with OnlyFloat64():
        expected = _greedy(exact(name).model, inputs)
    for actual in run_ranks(_our_greedy, exact(name).folder, inputs, **layout, **TIMEOUT):
        assert torch.equal(actual, expected)


# Some documents are shorter than the convolution. The second row is padded on both sides.
DOCUMENTS = [[5, 9, 2, 31, 7], [12], [3, 25, 8], [4, 18], [6, 30, 1, 11]]
PACKED = {
    "input_ids": torch.tensor([[5, 9, 2, 31, 7, 12, 3, 25, 8], [0, 4, 18, 6, 30, 1, 11, 0, 0]]),
    "position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2], [0, 0, 1, 0, 1, 2, 3, 0, 0]]),
}


def _packed_log_probs(parallel, folder):
    model, real = from_pretrained(folder), PACKED["input_ids"] != 0
    log_probs = model.token_log_probs(**PACKED, attention_mask=real.long())
    log_probs.sum().backward()
    parallel.reduce_gradients(model)
    return log_probs.detach()[(PACKED["position_ids"] > 0)[:, 1:]], full_gradients(model)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("dense_text", {}),
        pytest.param("dense_text", {"cp": 4}, marks=slow),
        pytest.param("dense_vision", LAYOUTS["ring3"], marks=slow),
        pytest.param("moe_text", {"tp": 2, "cp": 2, "ep": 2}, marks=slow),
    ],
    ids=str,
)
def test_packed_documents_give_what_each_gives_alone(exact, name, layout):
    oracle, by_document = exact(name), []
    for ids in map(torch.tensor, DOCUMENTS):
        with OnlyFloat64():
            logits = oracle.model(ids[None]).logits[0, :-1]
        by_document.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    expected = torch.cat(by_document)
    oracle.model.zero_grad()
    expected.sum().backward()
    gradients = oracle.gradients_by_our_keys(oracle.load())
    gradients = {key: x for key, x in gradients.items() if not key.startswith("visual")}
    for actual, own in run_in(layout, _packed_log_probs, oracle.folder):
        assert_close(actual, expected, **EXACT)
        assert_close(own, gradients, **EXACT)


def test_a_4d_mask_is_refused(tiny):
    with pytest.raises(ValueError, match=r"recurrent state of a delta net.*Pass a 2-D mask"):
        tiny.load()(IDS, torch.ones(2, 1, 9, 9).tril().bool())


def test_recomputation(tiny):
    tiny.assert_recomputes(**ONE_IMAGE)


def test_the_model_runs_on_the_fused_npu_operators(tiny):
    model = tiny.load()
    with stand_in("npu") as calls:
        fused = model(**ONE_IMAGE).logits
    assert {"npu_fusion_attention", "npu_rotary_mul", "npu_rms_norm"} <= {x.op for x in calls}
    assert_close(fused, tiny.model(**ONE_IMAGE).logits, atol=1e-4, rtol=0)
