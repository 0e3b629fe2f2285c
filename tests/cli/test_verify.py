import dataclasses
import subprocess
import sys
from unittest import mock

import pytest

from mindspeed_mm.backends import forbid_fallback
from mindspeed_mm.cli import main
from mindspeed_mm.cli._acceptance.attention_cases import CASES, GOLDEN_FOLDER
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks
from tests.layer_written_out import layer_written_out
from tests.processes import environment
from tests.stand_ins import stand_in

QUICK = ["--case", "uneven", "--dtype", "float32"]
LAYERS = ["--case", *(case.name for case in CASES)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_shipped_outputs_are_attention_written_out(case, golden):
    """`pytest --update-golden` on this test is what writes the files that `verify` reads."""
    inputs, dim = case.inputs(), case.layout.index("s")

    def written_out_in_float64():
        tokens = inputs["query"].movedim(dim, 0), inputs.get("key"), inputs.get("mask")
        causal = case.options.get("causal", False)
        return layer_written_out(case.weights(), case.heads, *tokens, causal).movedim(0, dim)

    shipped = dataclasses.replace(golden, folder=GOLDEN_FOLDER)
    shipped(written_out_in_float64(), case.name, reference=written_out_in_float64, sample=512)


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --cp 2 --dtype float64",
        "--tp 2 --cp 2 --dtype bfloat16",
        "--cp 4 --dtype float16 --context-parallel-algo megatron_cp_algo",
        "--cp 4 --dtype float32 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2",
    ],
)
def test_every_layer_passes(flags, capsys):
    assert run_ranks(main, ["verify", *flags.split(), *LAYERS], world_size=4) == [0] * 4
    out = capsys.readouterr().out
    assert out.count("Verifying ParallelContext(") == 1
    assert f"{len(CASES)} passed, 0 failed" in out


def test_a_missing_gradient_reduction_fails_parity(capsys):
    def broken():
        with mock.patch.object(ParallelContext, "reduce_gradients"):
            return main(["verify", "--cp", "2", *QUICK])

    assert run_ranks(broken, world_size=2) == [1, 1]
    out = capsys.readouterr().out
    assert "FAIL" in out
    assert "the gradient of proj_q.weight" in out
    assert "golden, rank" not in out


def test_a_fault_that_one_device_shares_fails_golden(capsys):
    forward = ParallelAttention.forward

    def broken():
        with mock.patch.object(
            ParallelAttention, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * 1.01
        ):
            return main(["verify", "--tp", "2", *QUICK])

    assert run_ranks(broken, world_size=2) == [1, 1]
    out = capsys.readouterr().out
    assert "golden, rank" in out
    assert "parity, rank" not in out


def test_it_starts_its_own_ranks():
    command = [sys.executable, "-m", "mindspeed_mm.cli", "verify", "--cp", "2", *QUICK]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    assert "cp=2" in done.stdout
    assert done.stdout.count("1 passed, 0 failed") == 1


@pytest.mark.slow
def test_it_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, *loopback, "-m", "mindspeed_mm.cli", "verify", "--tp", "2", *QUICK]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1 passed, 0 failed") == 1


@pytest.mark.parametrize("kind", ["npu", "cuda"])
def test_every_layer_is_within_the_accelerators_limits(kind):
    def on_stand_in():
        forbid_fallback()
        with stand_in(kind) as calls:
            return main(["verify", "--cp", "2", "--dtype", "bfloat16", *LAYERS]), len(calls) > 0

    assert run_ranks(on_stand_in, world_size=2) == [(0, True)] * 2
