import json
import subprocess
import sys
from argparse import ArgumentParser
from itertools import product

import pytest

from mindspeed_mm.cli import main
from mindspeed_mm.cli.layout import add_layout_arguments
from mindspeed_mm.cli.training import add_training_arguments, layout_of
from mindspeed_mm.parallel.settings import Settings
from mindspeed_mm.planning import Cluster, Layout, Workload, plan, predict
from tests.planning.workloads import ENCODER
from tests.processes import ROOT, environment

VIT = ENCODER | {"model_type": "vit"}
LLAMA_7B = {"model_type": "llama"}
FRUGAL = {"tile_tokens": 9, "recompute_head_groups": True, "keep_gathered_input": False}


def parsed(flags):
    parser = ArgumentParser()
    add_layout_arguments(parser, tp=2, cp=2, experts=True)
    add_training_arguments(parser, fsdp=True, recompute="full")
    return layout_of(parser.parse_args(flags))


def run_script(*command):
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(tp=2, dp=6, ep=4),
        Layout(tp=2, cp=3, dp=5, ring=3, fsdp=True, recompute="keep-attention"),
        Layout(tp=2, cp=6, ring=2, recompute="full", accumulate=4, **FRUGAL),
    ],
)
def test_flags_say_the_whole_layout_whatever_a_scripts_defaults(layout):
    assert parsed(layout.flags()) == layout
    Settings(**layout.settings()).check(layout.tp * layout.cp * layout.dp)


def test_communicators_take_memory_on_accelerators():
    workload, layout = Workload(VIT), Layout(cp=2, fsdp=True)
    free = predict(workload, Cluster(devices=2, memory=0.8, communicator_memory=0), layout)
    hccl = predict(workload, Cluster(devices=2, memory=0.8), layout)
    assert hccl.memory_bytes - free.memory_bytes == hccl.communicator_bytes == 2 * 400 * 2**20
    assert (free.fits, hccl.fits) == (True, False)
    assert Cluster(devices=2, memory=1, accelerator=False).communicator_bytes == 0
    with pytest.raises(ValueError, match="communicator_memory=-1"):
        Cluster(devices=2, memory=1, communicator_memory=-1)


def test_tight_memory_buys_recomputation_and_fsdp():
    workload, cluster = Workload(LLAMA_7B, tokens=16384), Cluster(devices=2, memory=80)
    best = plan(workload, cluster, global_batch=8, traces=1)[0]
    assert best.fits
    assert best.layout.recompute != "none"
    assert best.layout.fsdp or best.layout.tp == 2
    assert best.samples == 8
    assert best == predict(workload, cluster, best.layout)


@pytest.mark.slow
@pytest.mark.parametrize("network_link", [2, 50])
def test_pruning_keeps_the_best_layout(network_link):
    workload = Workload(LLAMA_7B, tokens=65536)
    cluster = Cluster(devices=16, devices_per_node=4, memory=64, network_link=network_link)
    every = [
        predict(workload, cluster, Layout(tp=tp, cp=cp, ring=ring, **options))
        for tp, cp, ring in product([1, 2, 4], [2, 4, 8, 16], [1, 2, 4, 8, 16])
        for recompute in ("none", "keep-attention")
        if tp * cp in (8, 16) and cp % ring == 0
        for options in [
            {"dp": 16 // tp // cp, "accumulate": tp * cp // 8, "recompute": recompute, "fsdp": True}
        ]
    ]
    best = plan(workload, cluster, global_batch=2)[0]
    assert best.step_seconds <= 1.02 * min(p.step_seconds for p in every if p.fits)


def test_the_command_reads_a_config_as_windows_saves_it(tmp_path, capsys):
    text = json.dumps(VIT, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    flags = ["plan", str(tmp_path), "--devices=2", "--memory=1", "--image=256x256", "--traces=2"]
    assert main([*flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ranked = plan(Workload(VIT, image=(256, 256)), Cluster(devices=2, memory=1), traces=2)
    speeds = [entry["samples_per_second"] for entry in report["predictions"]]
    assert speeds == sorted((p.samples_per_second for p in ranked), reverse=True)
    assert parsed(report["flags"]) == ranked[0].layout

    assert main(flags) == 0
    table = capsys.readouterr().out
    assert "a prediction" in table
    assert "of 1 GiB, of which a layout may use 0.9\n" in table
    assert table.endswith(" ".join(report["flags"]) + "\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 1 --memory 0.001", "No layout is predicted to fit"),
        ("--devices 2 --memory nan", "memory=nan must be a positive"),
        ("--devices 2 --memory 1 --batch 2 --global-batch 3", "multiple of the micro-batch"),
        ("--devices 67 --memory 1 --global-batch 1", "No layout uses all 67 devices"),
    ],
)
def test_the_command_explains_what_it_cannot_plan(flags, message, tmp_path, capsys):
    (config := tmp_path / "vit.json").write_text(json.dumps(VIT))
    with pytest.raises(SystemExit, match="1"):
        main(["plan", str(config), *flags.split()])
    printed = capsys.readouterr()
    assert message in printed.err
    assert "--tp" not in printed.out


@pytest.mark.slow
def test_the_training_script_runs_on_the_flags(tmp_path):
    layout = Layout(tp=2, cp=2, ring=2, recompute="keep-attention", accumulate=2, **FRUGAL)
    script = ROOT / "examples" / "train_wan.py"
    assert "step 2 " in run_script(script, "--output", tmp_path, "--steps=2", *layout.flags())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in a network namespace")
def test_predictions_hold_beside_real_runs(tmp_path):
    if subprocess.run("unshare --net --map-root-user true", shell=True).returncode:
        pytest.skip("this user may not make a network namespace")
    run_script(ROOT / "benchmarks" / "planner.py", "--json", tmp_path / "rows.json")
    for row in json.loads((tmp_path / "rows.json").read_text())["rows"]:
        assert row["bytes ratio"] == pytest.approx(1, abs=0.05), row
        assert row["memory ratio"] == pytest.approx(1, abs=0.15), row
