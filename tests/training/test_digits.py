"""The example gives one run, however it is laid out, launched, killed or resumed."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import matplotlib.figure
import matplotlib.image
import pytest
import torch
import torch.distributed.fsdp
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

from examples import train_digits
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.testing import run_ranks
from tests.processes import ROOT, environment

EXAMPLE = ROOT / "examples" / "train_digits.py"
CRASHING = ROOT / "tests" / "training" / "digits_with_a_crash.py"
RING = {"cp": 3, "context_parallel_algo": "megatron_cp_algo"}
HYBRID = {
    "cp": 4,
    "context_parallel_algo": "hybrid_cp_algo",
    "ulysses_degree_in_cp": 2,
    "schedule": Schedule(overlap=True),
}


def flags(folder, *more):
    short = ["--steps", "20", "--batch-size", "8", "--save-every", "10", "--dtype", "float64"]
    return ["--output", str(folder), *short, *more]


def train(folder, *more, **layout):
    args = train_digits.parse_arguments(flags(folder, *more))
    run_ranks(train_digits.train, args, **layout, params_dtype=torch.float64)


def results(folder):
    losses = json.loads((folder / "losses.json").read_text())
    return load_file(folder / "model.safetensors"), torch.tensor(losses, dtype=torch.float64)


def train_here(arguments):
    args = train_digits.parse_arguments(arguments)
    parallel = ParallelContext.single_device(params_dtype=getattr(torch, args.dtype))
    with parallel.as_current():
        train_digits.train(parallel, args)


@pytest.fixture(scope="module")
def assert_same_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one device")
    train_here(flags(folder))
    return lambda other: assert_close(results(other), results(folder), rtol=0, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [[], ["--wrap", "ddp"], ["--wrap", "fsdp"]], ids=str)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 3}, {"dp": 2, "tp": 2, "cp": 2}], ids=str)
def test_twenty_steps_match_one_device(layout, wrap, tmp_path, assert_same_run):
    train(tmp_path, *wrap, **layout)
    assert_same_run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [RING, HYBRID], ids=["ring", "hybrid"])
def test_so_do_the_other_attention_algorithms(layout, tmp_path, assert_same_run):
    train(tmp_path, "--wrap", "fsdp", **layout)
    assert_same_run(tmp_path)


def test_a_run_continues_in_another_layout(tmp_path, assert_same_run):
    train(tmp_path, "--steps", "10", "--wrap", "ddp", dp=2)
    train(tmp_path, tp=2)
    assert_same_run(tmp_path)
    for name in ("loss.png", "samples.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.05


def torchrun(folder, *commands):
    """Run a launcher for each command at once. Return their exit codes and the first's output."""
    variables = environment() | {"CRASH_MARKER": str(folder / "crashed"), "OMP_NUM_THREADS": "1"}
    variables.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    with ExitStack() as stack:
        log, nodes = stack.enter_context((folder / "log").open("w")), []
        for command in commands:
            node = subprocess.Popen([*launcher, *command], env=variables, stdout=log, stderr=log)
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)  # torchrun then ends its workers
        codes = [node.wait(timeout=600) for node in nodes]
    return codes, (folder / "log").read_text()


@pytest.mark.slow
def test_killed_on_four_ranks_and_resumed_on_three(tmp_path, assert_same_run):
    crashing = ["--nproc-per-node", "4", CRASHING, *flags(tmp_path, "--tp", "2", "--cp", "2")]
    codes, log = torchrun(tmp_path, crashing)
    assert codes == [1] and (tmp_path / "crashed").exists(), log
    codes, log = torchrun(
        tmp_path, ["--nproc-per-node", "3", EXAMPLE, *flags(tmp_path, "--tp", "3")]
    )
    assert codes == [0] and "Continuing after step 10," in log, log
    assert_same_run(tmp_path)


@pytest.mark.slow
def test_two_nodes(tmp_path, assert_same_run):
    job = ["--nnodes", "2", "--nproc-per-node", "2", EXAMPLE, *flags(tmp_path, "--tp", "2")]
    codes, log = torchrun(tmp_path, ["--node-rank", "0", *job], ["--node-rank", "1", *job])
    assert codes == [0, 0], log
    assert_same_run(tmp_path)


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_worker(tmp_path, assert_same_run):
    job = ["--max-restarts", "1", "--nproc-per-node", "2", CRASHING, *flags(tmp_path, "--cp", "2")]
    codes, log = torchrun(tmp_path, job)
    assert codes == [0] and "Continuing after step 10," in log, log
    assert_same_run(tmp_path)


@pytest.mark.slow
def test_the_default_run_draws_the_digits_it_is_asked_for(tmp_path):
    train_here(["--output", str(tmp_path)])
    model = train_digits.DigitTransformer()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    samples = train_digits.draw_digits(model.parallel, model, rows=20)
    judge = KNeighborsClassifier().fit(*load_digits(return_X_y=True))
    assert judge.score((samples.flatten(1).numpy() + 1) * 8, list(range(10)) * 20) > 0.9
