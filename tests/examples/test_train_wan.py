import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from statistics import mean

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mindspeed_mm.models import from_config, from_pretrained
from tests.processes import ROOT, environment

SCRIPT = ROOT / "examples" / "train_wan.py"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def run_together(*commands):
    """Run Python commands side by side, and return what the first printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        processes = []
        for command in commands:
            arguments = [sys.executable, *map(str, command)]
            process = stack.enter_context(subprocess.Popen(arguments, env=environment(), **pipes))
            stack.callback(process.terminate)
            processes.append(process)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs[0]


def on_two_nodes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return run_together(*([*torchrun, f"--node-rank={n}", SCRIPT, *arguments] for n in range(2)))


def steps_in(output):
    found = re.findall(r"step (\d+)  clip (\S+)  loss (\S+)", output)
    return [(int(step), size, float(loss)) for step, size, loss in found]


@pytest.mark.slow
def test_two_nodes_train_resume_and_export(tmp_path):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    steps = steps_in(on_two_nodes("--output", straight, "--steps=32", "--save-every=24"))
    _, sizes, losses = zip(*steps, strict=True)
    assert len(set(sizes)) == 4
    assert mean(losses[-8:]) < 0.6 * mean(losses[:4])

    shutil.copytree(straight / "step-00000024", resumed / "step-00000024")
    assert steps_in(on_two_nodes("--output", resumed, "--steps=32")) == steps[24:]
    assert_close(load_file(resumed / WEIGHTS), load_file(straight / WEIGHTS), rtol=0, atol=0)

    shutil.copytree(straight / "step-00000024", tmp_path / "ring" / "step-00000024")
    ring = ["--tp=1", "--cp=3", "--context-parallel-algo=megatron_cp_algo"]
    output = run_together([SCRIPT, "--output", tmp_path / "ring", "--steps=27", *ring])
    assert [loss for *_, loss in steps_in(output)] == pytest.approx(losses[24:27], rel=0.02)

    theirs, report = WanTransformer3DModel.from_pretrained(
        resumed, subfolder="transformer", output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = torch.randn(1, 4, 2, 4, 6), torch.tensor([500]), torch.randn(1, 7, 32)
    assert_close(theirs(*inputs)[0], from_pretrained(resumed / "transformer")(*inputs)[0])


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_fine_tuning_on_stored_clips(tmp_path, replicas):
    from_config(SCRIPT.parent / "configs" / "wan_small.json").save_pretrained(tmp_path / "start")
    for frames in (1, 2, 3):
        clip = {"latents": torch.randn(4, frames, 4, 6), "prompt": torch.randn(5, 32)}
        save_file(clip, tmp_path / f"{frames}.safetensors")
    folders = ["--pretrained", tmp_path / "start", "--data", tmp_path, "--output", tmp_path / "out"]
    output = run_together([SCRIPT, *folders, "--steps=3", "--tp=1", "--cp=1", f"--dp={replicas}"])
    assert len(steps_in(output)) == 3
    before, after = (from_pretrained(tmp_path / name) for name in ("start", "out/transformer"))
    assert 0 < (after.proj_out.weight - before.proj_out.weight).abs().max() < 0.01


def test_the_large_config_is_the_14b_model():
    model = from_config(SCRIPT.parent / "configs" / "wan_14b.json", device="meta")
    with torch.device("meta"):
        theirs = WanTransformer3DModel()
    assert sum(p.numel() for p in model.parameters()) == theirs.num_parameters() > 14e9
