import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm.cli.launcher import launch
from mindspeed_mm.launching.environment import LOOPBACK, rank_environment
from mindspeed_mm.testing import RankError, run_ranks
from tests.liveness import programs
from tests.processes import environment, pids_in, running, wait_until

slow = pytest.mark.slow

STATES = {
    "returns": "has returned",
    "destroys": "has destroyed its context",
    "pauses": "does not respond",
    "sleeps": r"is late: it is in go_missing \(programs.py:\d+\)",
}
STEPS = {
    "reduce": r"reduce_gradients \(programs.py:\d+",
    "layer": r"\w*\.?forward \(programs.py:\d+.*all-to-all\)",
    "ring": r"\w*\.?forward \(programs.py:\d+.*send and receive\)",
    "save": r"checkpoint.save \(",
    "own": r"distributed.all_reduce \(",
    "ddp": r"backward \(|DistributedDataParallel.forward",
    "fully_shard": r"\S*(pre_forward|unshard)",
}


def verdict(state, step):
    return rf"The job is waiting for rank 2\. Rank 2 {state}.*? waits? in ({STEPS[step]})"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("mindspeed_mm.launching.job._FAILURE_GRACE", 0.2)


@pytest.mark.parametrize(
    ("mishap", "step"),
    [
        ("returns", "reduce"),
        ("destroys", "ddp"),
        ("pauses", "layer"),
        pytest.param("sleeps", "save", marks=slow),
        pytest.param("returns", "ring", marks=slow),
        pytest.param("destroys", "fully_shard", marks=slow),
        pytest.param("destroys", "own", marks=slow),
    ],
)
def test_the_missing_rank_and_the_step_are_named(tmp_path, mishap, step):
    with pytest.raises(RankError, match=f"^{verdict(STATES[mishap], step)}"):  # not at timeout=60
        run_ranks(programs.train, mishap, step, tmp_path, world_size=3, timeout=60)


def test_a_rank_that_catches_the_error_can_read_the_name():
    def job(parallel):
        if parallel.cp_rank == 1:
            parallel.destroy()
            return
        with pytest.raises(RuntimeError, match=r"waiting for rank 1\..*in gather_sequence"):
            parallel.gather_sequence(torch.zeros(2), 0)

    run_ranks(job, cp=2, timeout=60)


def test_a_chain_of_waits_leads_to_its_root():
    def job(parallel):
        if dist.get_rank() == 3:
            time.sleep(programs.LONG)
        # Rank 2 waits for rank 3, and rank 0 for rank 2 only.
        if dist.get_rank() != 1:
            dist.all_reduce(
                torch.zeros(1), group=parallel.dp_pg if parallel.dp_rank == 0 else parallel.tp_pg
            )

    def start():
        job(programs.connect(programs.TIMEOUT, tensor_model_parallel_size=2))

    with pytest.raises(
        RankError, match=r"^The job is waiting for rank 3\. .* Ranks 0 and 2 wait in"
    ):
        run_ranks(start, world_size=4, timeout=60)


@slow
def test_the_timeout_of_run_ranks_names_the_rank_too():
    def job(parallel):
        time.sleep(programs.LONG * parallel.dp_rank)
        dist.barrier()

    with pytest.raises(RankError, match=r"timeout=4 s. The job is waiting for rank 1\..*barrier"):
        run_ranks(job, dp=2, timeout=4)


def test_without_a_context_a_rank_that_returns_ends_the_wait():
    with pytest.raises(RankError, match="rank 1 has returned"):
        run_ranks(lambda: dist.get_rank() or dist.barrier(), world_size=2, timeout=60)


@slow
def test_a_wait_within_the_timeout_and_an_idle_job_are_left_alone(capfd):
    def job():
        parallel = programs.connect(programs.TIMEOUT)
        time.sleep(programs.TIMEOUT / 2 * parallel.dp_rank)
        dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)
        time.sleep(programs.TIMEOUT + 1)
        dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)

    run_ranks(job, world_size=2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("mishap", "step"), [("returns", "own"), pytest.param("pauses", "reduce", marks=slow)]
)
def test_the_launcher_blames_no_healthy_rank(tmp_path, mishap, step):
    with pytest.raises(RankError, match=verdict(STATES[mishap], step)) as caught:
        launch(programs.train, mishap, step, tmp_path, world_size=3)
    assert not re.search(r"Rank \d of 3 failed", f"{caught.value} {caught.value.__cause__}")
    assert [running(pid) for pid in pids_in(tmp_path)] == [False] * 3


@slow
@pytest.mark.parametrize("mishap", ["returns", "sleeps"])
def test_a_wait_on_a_device_is_named_before_the_watchdog_ends_it(mishap):
    start = time.monotonic()
    with pytest.raises(RankError, match=rf"Rank 1 {STATES[mishap]}.*Rank 0 waits in run_ahead"):
        launch(programs.run_ahead, mishap, world_size=2)
    assert time.monotonic() - start < programs.LONG / 2


@slow
def test_a_rank_that_finishes_first_does_not_end_a_devices_job():
    assert launch(programs.run_ahead, "finishes", world_size=2) is None


@slow
@pytest.mark.parametrize(
    ("mishap", "step", "state"), [("returns", "ddp", "has exited"), ("pauses", "own", "does not")]
)
def test_under_torchrun(tmp_path, mishap, step, state):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"{LOOPBACK}:0",
        "--local-addr",
        LOOPBACK,
    ]
    command = [*torchrun, *meeting, programs.__file__, mishap, step, tmp_path]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, env=environment(), stderr=file) as job:
        try:
            wait_until(lambda: job.poll() is not None or "mindspeed_mm: " in log.read_text())
        finally:
            for pid in pids_in(tmp_path):  # torchrun would give a paused rank 30 s
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.terminate()
    assert re.search(verdict(state, step), log.read_text()), log.read_text()


@slow
def test_a_fork_and_a_store_that_leaves_with_rank_0_cause_nothing():
    with socket.create_server((LOOPBACK, 0)) as probe:
        meeting = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1])}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            variables = environment() | rank_environment(rank, 2) | meeting
            command = [sys.executable, "-W", "ignore::DeprecationWarning", programs.__file__]
            ranks.append(
                subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)
            )
            stack.callback(ranks[-1].kill)
        assert [rank.communicate(timeout=120)[1] for rank in ranks] == ["", ""]
        assert [rank.returncode for rank in ranks] == [0, 0]


@pytest.mark.parametrize("step", ["reduce_gradients", "ddp"])
def test_the_training_calls_raise_the_name_themselves(step):
    def job(parallel):
        if parallel.dp_rank == 1:
            parallel.destroy()
            return
        with pytest.raises(RuntimeError, match=rf"waiting for rank 1\..*in {step} "):
            getattr(parallel, step)(torch.nn.Linear(2, 2))

    run_ranks(job, dp=2, timeout=60)
