import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest

from mindspeed_mm.cli.launcher import launch
from mindspeed_mm.launching import job
from mindspeed_mm.testing import RankError, run_ranks
from tests.cli import programs
from tests.processes import environment, pids_in, running, wait_until


def test_local_ranks_meet_on_loopback():
    assert launch(programs.sum_of_ranks, 10, world_size=3) == (0, 33, "127.0.0.1")


def test_ranks_that_cannot_be_forked_start_afresh(monkeypatch):
    """As on a machine with an accelerator."""
    monkeypatch.setattr(job, "can_fork_ranks", lambda: False)
    assert launch(programs.sum_of_ranks, 10, world_size=2) == (0, 21, "127.0.0.1")


def test_later_jobs_reuse_the_fork_server_unless_it_has_died():
    server = launch(os.getppid, world_size=2)
    if job.can_fork_ranks():
        assert launch(os.getppid, world_size=2) == server
        os.kill(server, signal.SIGKILL)
        wait_until(lambda: not running(server))
    assert launch(os.getppid, world_size=2) != server


def test_a_rank_takes_a_queue_and_waits_for_its_threads():
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    launch(programs.put_from_a_thread, queue, world_size=2)
    assert not queue.empty()
    assert {queue.get(), queue.get()} == {"0", "1"}


def test_a_script_without_a_guard_fails_instead_of_launching_again(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from mindspeed_mm.cli.launcher import launch\nlaunch(print, world_size=2)")
    command = [sys.executable, script]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert "if __name__ == '__main__'" in done.stderr
    assert "died with exit code 1" in done.stderr


def test_one_rank_runs_in_this_process():
    assert launch(os.getpid, world_size=1) == os.getpid()


def test_a_running_job_is_joined():
    results = run_ranks(lambda: launch(os.getpid, world_size=2) == os.getpid(), world_size=2)
    assert results == [True, True]


def test_the_first_cause_is_raised(tmp_path):
    with pytest.raises(ValueError, match="no such width: 7") as caught:
        launch(programs.last_rank_raises, tmp_path, world_size=3)
    assert "Rank 2 of 3 failed" in str(caught.value.__cause__)
    assert [running(pid) for pid in pids_in(tmp_path)] == [False] * 3


def test_a_death_ends_the_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_FAILURE_GRACE", 0.2)
    with pytest.raises(RankError, match="Rank 1 died with SIGKILL"):
        launch(programs.last_rank_dies, tmp_path, world_size=2)
    assert [running(pid) for pid in pids_in(tmp_path)] == [False] * 2


@pytest.mark.parametrize(
    ("end", "exit_code", "finished"),
    [(signal.SIGTERM, 0, 2), (signal.SIGINT, 130, 0), (signal.SIGKILL, -9, 0)],
    ids=["handled", "interrupted", "killed"],
)
def test_no_process_outlives_the_launcher(tmp_path, end, exit_code, finished):
    command = [sys.executable, programs.__file__, "finish_when_asked", tmp_path]
    with subprocess.Popen(command, env=environment()) as process:
        try:
            wait_until(lambda: len(pids_in(tmp_path)) == 2)
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(end)
            assert process.wait(60) == exit_code
        finally:
            process.kill()
    wait_until(lambda: not any(running(member.pid) for member in family))
    assert len(list(tmp_path.glob("*.finished"))) == finished


def test_ranks_finish_when_a_scheduler_signals_every_process(tmp_path):
    command = [sys.executable, programs.__file__, "finish_when_asked", tmp_path]
    with subprocess.Popen(command, env=environment()) as process:
        try:
            wait_until(lambda: len(pids_in(tmp_path)) == 2)
            for member in psutil.Process(process.pid).children():
                member.terminate()
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert len(list(tmp_path.glob("*.finished"))) == 2
