"""A family that is defined outside the package: the one that docs/your-own-family.md writes."""

import json
import runpy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm import cli
from mindspeed_mm.models import (
    FamilySpec,
    ModelSpec,
    PretrainedModel,
    from_config,
    from_pretrained,
    register_family,
    registry,
)
from mindspeed_mm.models.vit import ViTModel
from mindspeed_mm.planning import Cluster, Layout, Workload, predict
from tests.processes import environment
from tests.serving.helpers import infer, local_server, serve_command
from tests.test_docs import ROOT, scripts_of

PIXELS = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write the page's module, and keep what it registers from the other tests."""
    families = dict(registry._families())
    monkeypatch.setattr(registry, "_families", lambda: families)
    (script,) = scripts_of(ROOT / "docs/your-own-family.md")
    (tmp_path / "ijepa.py").write_text(script.source)
    return tmp_path / "ijepa.py"


@pytest.fixture
def ijepa(module):
    return runpy.run_path(str(module))


@pytest.fixture
def folder(ijepa, tmp_path):
    from_config(ijepa["TINY"] | {"model_type": "ijepa"}).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def cost(folder, **sizes):
    return predict(Workload(folder, **sizes), Cluster(devices=2, memory=64), Layout(tp=2))


def test_it_is_saved_under_its_own_name(ijepa, folder):
    config = json.loads((folder / "config.json").read_text())
    assert (config["architectures"], config["model_type"]) == (["IJepaModel"], "ijepa")
    assert type(from_pretrained(folder)) is ijepa["IJepaModel"]


def test_one_traced_block_predicts_what_all_of_them_do(ijepa, folder):
    one_block = cost(folder)
    register_family(FamilySpec("ijepa", [replace(ijepa["spec"], block_kinds=None)]))
    all_blocks = cost(folder)
    assert one_block.sent_bytes == all_blocks.sent_bytes
    assert one_block.sent_bytes["tp"] > 0
    assert one_block.state_bytes == all_blocks.state_bytes
    with pytest.raises(ValueError, match="IJepaModel has no use for --tokens"):
        cost(folder, tokens=9)


def test_it_is_served(folder):
    model = from_pretrained(folder, torch.bfloat16)
    with local_server(model) as server:
        reply = infer(server, "http", PIXELS.numpy()).as_numpy("output_0")
    assert_close(torch.tensor(reply), model(PIXELS.bfloat16()).float())


def test_what_its_spec_lacks_is_named(ijepa, folder):
    register_family(FamilySpec("ijepa", [replace(ijepa["spec"], block_kinds=[])]))
    with pytest.raises(ValueError, match="count 0 kinds of blocks, but its Blocks then hold 2"):
        cost(folder)
    register_family(FamilySpec("ijepa", [ModelSpec(ijepa["IJepaModel"])]))
    with pytest.raises(ValueError, match=r"IJepaModel cannot be planned .* example_inputs"):
        cost(folder)
    with pytest.raises(ValueError, match="give its ModelSpec a signature"):
        local_server(from_pretrained(folder))


def test_no_family_takes_the_place_of_another(ijepa):
    with pytest.raises(ValueError, match="'wan' is one of our families"):
        register_family(FamilySpec("wan", [ijepa["spec"]]))
    with pytest.raises(ValueError, match="'vit' has an architecture ViTModel already"):
        register_family(FamilySpec("mine", [ModelSpec(ViTModel)]))
    with pytest.raises(TypeError, match="Pass a FamilySpec"):
        register_family(ijepa["spec"])
    with pytest.raises(TypeError, match="must be a subclass of PretrainedModel"):
        ModelSpec(torch.nn.Linear)
    with pytest.raises(TypeError, match="Write `config: MyConfig`"):
        ModelSpec(type("Bare", (PretrainedModel,), {}))


def test_the_plan_command_imports_it(folder, monkeypatch, capsys):
    del registry._families()["ijepa"]
    monkeypatch.chdir(folder.parent)
    monkeypatch.syspath_prepend("elsewhere")  # so that the path is restored
    command = ["plan", str(folder), "--devices", "2", "--memory", "64", "--traces", "1", "--json"]
    for flags, advice in (([], "with --import"), (["--import", "absent.py"], "without .py")):
        with pytest.raises(SystemExit):
            cli.main([*command, *flags])
        assert advice in capsys.readouterr().err
    assert cli.main([*command, "--import", "ijepa"]) == 0
    assert "IJepaModel" in capsys.readouterr().out


@pytest.mark.slow
def test_the_serve_command_imports_it_on_each_rank(folder):
    path = f"{environment()['PYTHONPATH']}:{folder.parent}"
    with serve_command(folder, "--import", "ijepa", "--tp", 2, PYTHONPATH=path) as server:
        reply = infer(server, "grpc", PIXELS.numpy()).as_numpy("output_0")
    assert_close(torch.tensor(reply), from_pretrained(folder)(PIXELS))
