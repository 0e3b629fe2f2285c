"""Experts come as a tensor each, as two stacks, or as two transposed stacks."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint import files, full_state_dict
from mindspeed_mm.checkpoint.weights import load_weights
from mindspeed_mm.models import from_config, from_pretrained, from_transformers
from mindspeed_mm.models.common.moe import GroupedExperts
from mindspeed_mm.testing import run_ranks
from tests.models import test_qwen3_moe as text
from tests.models import test_qwen3_vl_moe as vision
from tests.models.oracle import Oracle

EXACT = {"rtol": 0, "atol": 0}
FILE = "model.safetensors"
SERIES = {
    "gate_up_proj": ["experts.*.gate.weight", "experts.*.up.weight"],
    "down_proj": "experts.*.down.weight",
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Oracle(text.original(), tmp_path_factory)


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    return Oracle(vision.original(), tmp_path_factory)


def rewritten(oracle, folder, tensors):
    shutil.copy(oracle.folder / "config.json", folder)
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / FILE)
    return folder


def as_released(oracle):
    """Return Qwen3-VL-MoE's tensors with the experts transposed."""
    state = oracle.model.state_dict()
    return {key: x.mT if ".experts." in key else x for key, x in state.items()}


def test_qwen3_moe_is_saved_with_a_tensor_for_each_expert(qwen, tmp_path):
    qwen.load().save_pretrained(tmp_path, max_shard_size=20_000)
    saved = files.open_weights(tmp_path)
    assert saved["model.layers.2.mlp.experts.6.up_proj.weight"].shape == (11, 20)
    assert_close(dict(saved), load_file(qwen.folder / FILE), **EXACT)


def test_qwen3_vl_moe_is_saved_as_it_was_released(qwen_vl, tmp_path):
    qwen_vl.load().save_pretrained(tmp_path)
    assert_close(load_file(tmp_path / FILE), as_released(qwen_vl), **EXACT)


@pytest.mark.parametrize("family", ["qwen", "qwen_vl"])
def test_the_stacks_that_transformers_holds_are_read(family, request, tmp_path):
    oracle = request.getfixturevalue(family)
    expected, folder = oracle.load().state_dict(), tmp_path
    assert_close(from_transformers(oracle.model).state_dict(), expected, **EXACT)
    rewritten(oracle, folder, oracle.model.state_dict())
    assert_close(from_pretrained(folder).state_dict(), expected, **EXACT)


@pytest.mark.parametrize("width", [20, 10], ids=["down", "gate_up"])
def test_square_experts_mean_the_same_to_transformers(width, tmp_path_factory, tmp_path):
    oracle = Oracle(vision.original({"moe_intermediate_size": width}), tmp_path_factory)
    from_transformers(oracle.model).save_pretrained(tmp_path)
    again = type(oracle.model).from_pretrained(tmp_path)
    assert_close(again.state_dict(), oracle.model.state_dict(), **EXACT)
    assert_close(from_pretrained(tmp_path).state_dict(), oracle.load().state_dict(), **EXACT)


def _read(parallel, folders, exported):
    opened, tensor = [], files._OpenFile.tensor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            files._OpenFile, "tensor", lambda f, key: opened.append(key) or tensor(f, key)
        )
        plain = [from_pretrained(folder) for folder in folders]
    late = [from_pretrained(folder, device="meta") for folder in folders]
    for model in late:
        parallel.materialize(parallel.fully_shard(model))
    checkpoint.export(exported, late[0])
    experts = {int(key.split(".")[5]) for key in opened if key.startswith("model.layers.0.mlp.ex")}
    return experts, [full_state_dict(model) for model in (*plain, *late)]


def test_each_rank_reads_its_own_experts(qwen, qwen_vl, tmp_path):
    folders = qwen.folder, rewritten(qwen_vl, tmp_path, as_released(qwen_vl))
    exported = tmp_path / "export" / FILE
    expected = [from_transformers(each.model).state_dict() for each in (qwen, qwen_vl)]
    experts, states = zip(*run_ranks(_read, folders, exported, dp=2, tp=2, ep=2), strict=True)
    assert experts == ({0, 1, 2, 3}, {4, 5, 6}) * 2
    assert_close(states, (expected * 2,) * 4, **EXACT)
    assert_close(load_file(exported), expected[0], **EXACT)


def test_a_missing_or_misshapen_expert_is_named(qwen, qwen_vl, tmp_path):
    tensors = load_file(qwen.folder / FILE)
    del tensors["model.layers.2.mlp.experts.5.up_proj.weight"]
    with pytest.raises(ValueError, match=r"Missing: model.layers.2.mlp.experts.5.up_proj.weight\."):
        from_pretrained(rewritten(qwen, tmp_path, tensors))
    with pytest.raises(ValueError, match=r"gate_up_proj is \[7, .*needs \[7, 20, 24\]"):
        qwen_vl.load(overrides={"text_config": {"moe_intermediate_size": 12}})


def test_experts_may_be_drawn_afresh(qwen):
    model = qwen.load(reinitialize=["model.layers.0.mlp"])
    fresh, kept = (model.decoder.layers[index].mlp.experts.down_proj.std() for index in (0, 2))
    assert fresh < 0.03 < kept


def test_wide_routers_do_not_decide_the_dtype(qwen, tmp_path):
    tensors = load_file(qwen.folder / FILE)
    narrow = {key: x if ".gate." in key else x.bfloat16() for key, x in tensors.items()}
    assert from_pretrained(rewritten(qwen, tmp_path, narrow)).dtype == torch.bfloat16


def test_any_module_may_be_exported_as_a_series(tmp_path):
    experts, again = GroupedExperts(6, 5, 3), GroupedExperts(6, 5, 3)
    checkpoint.export(tmp_path / FILE, experts, rename=SERIES.get)
    assert torch.equal(
        load_file(tmp_path / FILE)["experts.2.up.weight"], experts.gate_up_proj[2, 5:]
    )
    load_weights(again, tmp_path / FILE, SERIES.get)
    assert_close(again.state_dict(), experts.state_dict(), **EXACT)
    with pytest.raises(ValueError, match=r"Every name needs a \* for the index"):
        checkpoint.export(tmp_path / FILE, experts, rename=lambda key: [f"{key}.*", key])


@pytest.mark.slow
def test_a_long_header_is_not_parsed_for_every_few_tensors(tmp_path, monkeypatch):
    sizes = {"num_experts": 128, "num_hidden_layers": 48, "model_type": "qwen3_moe"}
    model = from_config(text.SIZES | sizes)
    model.save_pretrained(tmp_path)
    parsed, parse = [], files._OpenFile._map
    monkeypatch.setattr(files._OpenFile, "_map", lambda file: parsed.append(file) or parse(file))
    monkeypatch.setattr(files, "_BYTES_PER_MAPPING", 2**14)  # as if the experts were large
    assert_close(from_pretrained(tmp_path).state_dict(), model.state_dict(), **EXACT)
    assert len(parsed) == 1
