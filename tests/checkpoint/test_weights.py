import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from mindspeed_mm.checkpoint import export, full_gradients, full_state_dict
from mindspeed_mm.checkpoint.weights import Stored, load_weights
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.testing import run_ranks
from tests.checkpoint.helpers import assert_equal, backward, build, on_one_device

layouts = pytest.mark.parametrize(
    ("layout", "wrapper"),
    [
        ({"tp": 3}, "plain"),
        ({"tp": 2, "dp": 2}, "ddp"),
        ({"tp": 2, "cp": 2}, "fsdp"),
        ({"tp": 3}, "fsdp"),
    ],
    ids=["tp3", "tp2-dp2-ddp", "tp2-cp2-fsdp", "tp3-fsdp"],
)


def whole_weights(seed=0):
    return {name: tensor.clone() for name, tensor in on_one_device(seed).state_dict().items()}


@layouts
def test_whole_weights_and_gradients_are_those_of_one_device(layout, wrapper):
    def compare(parallel):
        whole = on_one_device()
        backward(whole, whole.parallel)
        model = build(wrapper=wrapper)
        backward(model, parallel)
        assert_equal(full_state_dict(model), whole.state_dict())
        expected = {name: p.grad for name, p in whole.named_parameters() if p.requires_grad}
        assert_close(full_gradients(model), expected, rtol=0, atol=1e-12)

    run_ranks(compare, **layout)


def test_wrappers_leave_no_trace_in_names():
    def compare(parallel):
        model = build()
        model.mlp = checkpoint_wrapper(model.mlp)
        assert_equal(full_state_dict(torch.compile(model, backend="eager")), whole_weights())

    run_ranks(compare, tp=2)
    model = on_one_device()
    assert_equal(full_state_dict(model.parallel.ddp(model)), whole_weights())


RENAMED = {
    "attention.proj_qkv.weight": ["q", "k", "v"],
    "mlp.net.0.proj.bias": ["up", "gate"],
    "mlp.net.2.weight": [Stored("conv", shape=(12, 7, 1, 1))],
    "norm.weight": [Stored("norm", start=12)],
    "norm.bias": [Stored("norm", start=0)],
    "count": None,
}


def rename(name):
    return RENAMED.get(name, name)


def renamed_weights():
    weights = whole_weights()
    qkv = weights.pop("attention.proj_qkv.weight").split([12, 6, 6])
    weights.update(zip("qkv", qkv, strict=True))
    weights["up"], weights["gate"] = weights.pop("mlp.net.0.proj.bias").chunk(2)
    weights["conv"] = weights.pop("mlp.net.2.weight")[..., None, None]
    weights["norm"] = torch.cat([weights.pop("norm.bias"), weights.pop("norm.weight")])
    del weights["count"], weights["tied.weight"]
    return {name: tensor.clone() for name, tensor in weights.items()}


@layouts
def test_stacked_reshaped_and_sliced_tensors_go_both_ways(tmp_path, layout, wrapper):
    save_file(renamed_weights(), tmp_path / "theirs.safetensors")

    def load_then_export(parallel):
        model = build(seed=1, wrapper=wrapper)
        load_weights(model, tmp_path / "theirs.safetensors", rename)
        assert_equal(full_state_dict(model), whole_weights() | {"count": whole_weights(1)["count"]})
        export(tmp_path / "new" / "ours.safetensors", model, rename=rename)

    run_ranks(load_then_export, **layout)
    assert_equal(load_file(tmp_path / "new" / "ours.safetensors"), renamed_weights())


def test_export_casts_floating_point_tensors_only(tmp_path):
    export(tmp_path / "model.safetensors", on_one_device(), dtype=torch.bfloat16)
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in whole_weights().items()}
    del expected["tied.weight"]
    assert_equal(load_file(tmp_path / "model.safetensors"), expected)


def test_a_failed_export_raises_on_every_rank(tmp_path):
    (tmp_path / "file").touch()

    def fail(parallel):
        with pytest.raises(OSError, match="file"):
            export(tmp_path / "file" / "model.safetensors", build())
        with pytest.raises(ValueError, match="renamed to same overlap"):
            export(tmp_path / "model.safetensors", build(), rename=lambda _: "same")
        with pytest.raises(ValueError, match=r"ends in \.safetensors"):
            export(tmp_path, build())

    run_ranks(fail, tp=2)
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_an_index_of_files_and_either_name_of_a_tied_weight(tmp_path):
    weights = whole_weights()
    del weights["few.weight"]
    file_of = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for file in set(file_of.values()):
        save_file({k: v for k, v in weights.items() if file_of[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    model = on_one_device(seed=1)
    load_weights(model, tmp_path)
    assert_equal(model.state_dict(), whole_weights())

    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors is missing"):
        load_weights(model, tmp_path)


def test_a_bad_file_is_named_on_every_rank_before_any_weight_changes(tmp_path):
    weights = whole_weights()
    save_file(weights, tmp_path / "cut.safetensors")
    torch.save(weights, tmp_path / "cut.pt")
    for file in tmp_path.iterdir():
        os.truncate(file, file.stat().st_size - 40)
    del weights["norm.bias"]
    weights |= {"stray": torch.ones(1), "few.bias": torch.ones(3)}
    save_file(weights, tmp_path / "other.safetensors")
    faults = {
        "cut.safetensors": r"cut\.safetensors .* is truncated",
        "cut.pt": r"cut\.pt is truncated",
        "other.safetensors": r"Missing: norm.bias. Unexpected: stray.*few.bias is \[3\].*\[2\]",
    }

    def refuse(parallel):
        model = build(seed=1)
        save_file(whole_weights(), good := tmp_path / f"good{parallel.tp_rank}.safetensors")
        for file, message in faults.items():
            with pytest.raises(ValueError, match=message):
                load_checkpoint(model, tmp_path / file if parallel.tp_rank else good, strict=True)
        assert_equal(full_state_dict(model), whole_weights(1))

    run_ranks(refuse, tp=2)


@pytest.mark.parametrize(
    "wrap", [dict, lambda w: {"model": w}, lambda w: {"state_dict": w, "n": 1}]
)
def test_load_checkpoint_unwraps_and_shards(tmp_path, wrap):
    torch.save(wrap(whole_weights()), tmp_path / "model.pth")

    def load(parallel):
        model = build(seed=1)
        assert load_checkpoint(model, str(tmp_path / "model.pth")) == ([], [])
        assert_equal(full_state_dict(model), whole_weights())

    run_ranks(load, tp=2)


def test_load_checkpoint_warns_of_some_mismatches_and_refuses_a_total_one(tmp_path):
    model = nn.Linear(2, 3)
    torch.save({"weight": torch.ones(3, 2), "stray": torch.ones(1)}, tmp_path / "some.pt")
    with pytest.warns(match="lacks bias"), pytest.warns(match="holds stray"):
        assert load_checkpoint(model, tmp_path / "some.pt") == (["bias"], ["stray"])
    assert model.weight.eq(1).all()
    torch.save({"net.weight": torch.ones(3, 2)}, tmp_path / "none.pt")
    with pytest.raises(ValueError, match=r"Unexpected: net\.weight"):
        load_checkpoint(model, tmp_path / "none.pt")


def test_assign_gives_a_meta_model_memory_and_keeps_its_ties(tmp_path):
    save_file(whole_weights(), tmp_path / "model.safetensors")

    def load(parallel):
        with torch.device("meta"):
            model = build().float()
        with pytest.raises(ValueError, match="meta device"):
            load_checkpoint(model, tmp_path / "model.safetensors")
        load_checkpoint(model, tmp_path / "model.safetensors", assign=True)
        assert_equal(full_state_dict(model), whole_weights())
        assert model.tied.weight is model.few.weight
        assert model.few.weight.requires_grad and not model.frozen.requires_grad

    run_ranks(load, tp=2)


def test_load_checkpoint_runs_no_pickled_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="never unpickled"):
        load_checkpoint(nn.Linear(2, 3), tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_module_that_converts_its_state_dict_is_loaded_through_its_hooks():
    def stored_doubled(module, state, *_):
        state["weight"] = state["weight"].detach() * 2

    def loaded_halved(module, state, *_):
        state["weight"] = state["weight"] / 2

    model = nn.Linear(1, 1, bias=False)
    model.register_state_dict_post_hook(stored_doubled)
    model.register_load_state_dict_pre_hook(loaded_halved)
    load_weights(model, {"weight": torch.tensor([[6.0]])})
    assert model.weight.item() == 3
