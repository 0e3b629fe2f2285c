import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import DistributedTest, RankError, judge_expression, run_ranks
from mindspeed_mm.testing.ranks import pool as _pool


def sum_of_ranks(offset=0):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total.item()


def on_rank(rank, action):
    """One rank does `action` while the others wait for it."""
    if dist.get_rank() == rank:
        action()
    dist.barrier()


def test_results_come_in_rank_order():
    assert run_ranks(dist.get_rank, world_size=3) == [0, 1, 2]
    assert run_ranks(sum_of_ranks, 10, world_size=3) == [33] * 3


def test_closures_and_tensors_travel_both_ways():
    x = torch.arange(3.0)
    results = run_ranks(lambda: x * dist.get_rank(), world_size=2)
    assert [result.tolist() for result in results] == [[0, 0, 0], [0, 1, 2]]


def test_processes_are_reused_across_world_sizes():
    three = run_ranks(os.getpid, world_size=3)
    assert len({os.getpid(), *three}) == 4
    assert run_ranks(os.getpid, world_size=2) == three[:2]


def test_each_call_starts_afresh():
    def look_then_spoil():
        state = (torch.rand(1).item(), random.random(), torch.get_default_dtype())
        state += (torch.is_grad_enabled(), torch.empty(1).device.type, os.environ.get("SPOILED"))
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        os.environ["SPOILED"] = "yes"
        dist.destroy_process_group()
        return state

    first = run_ranks(look_then_spoil, world_size=2)
    assert first[0][2:] == (torch.float32, True, "cpu", None)
    assert run_ranks(look_then_spoil, world_size=2) == first


def test_a_layout_gets_its_context_and_the_next_call_none():
    def place(parallel, label):
        return label, parallel.tp_rank, parallel.dp_rank, parallel.params_dtype

    places = run_ranks(place, "x", tp=2, dp=2, params_dtype=torch.bfloat16)
    assert places == [("x", t, d, torch.bfloat16) for d in range(2) for t in range(2)]
    assert run_ranks(lambda: get_parallel_context().mesh, world_size=4) == [None] * 4


def test_ranks_that_cannot_be_forked_start_afresh(monkeypatch):
    """As on a machine with an accelerator."""
    monkeypatch.setattr(_pool, "can_fork_ranks", lambda: False)
    pool = _pool.Pool(clone_caller=True)
    try:
        assert pool.run(sum_of_ranks, world_size=2, timeout=120) == [1, 1]
    finally:
        pool.close()


def test_ranks_follow_the_callers_environment_and_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("COLOUR", "green")
    monkeypatch.chdir(tmp_path)
    seen = run_ranks(lambda: (os.environ["COLOUR"], os.path.realpath(".")), world_size=1)
    assert seen == [("green", str(tmp_path))]


def test_a_failure_shows_its_own_traceback_and_not_the_peers():
    def compare():
        width = 3
        assert width == 4

    with pytest.raises(AssertionError, match="3 == 4") as caught:
        run_ranks(on_rank, 1, compare, world_size=3)
    report = str(caught.value.__cause__)
    assert report.startswith("Rank 1 of 3 failed:")
    assert "assert width == 4" in report
    assert run_ranks(sum_of_ranks, world_size=3) == [3] * 3


def test_an_exception_that_cannot_be_pickled_is_still_shown():
    def fail():
        raise ValueError("with a lock", threading.Lock())

    with pytest.raises(RankError, match="with a lock"):
        run_ranks(fail, world_size=2)


@pytest.mark.parametrize(
    ("die", "how"),
    [(lambda: os._exit(7), "exit code 7"), (lambda: signal.raise_signal(9), "SIGKILL")],
)
def test_a_death_is_reported(die, how):
    with pytest.raises(RankError, match=f"Rank 1 died with {how}"):
        run_ranks(on_rank, 1, die, world_size=2)


def test_a_hang_ends_with_each_ranks_stack():
    def oversleep():
        time.sleep(600)

    pids = run_ranks(os.getpid, world_size=2)
    with pytest.raises(RankError, match=r"(?s)Rank 0 is at.*barrier.*Rank 1 is at.*oversleep"):
        run_ranks(on_rank, 1, oversleep, world_size=2, timeout=3)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_rank_can_skip():
    with pytest.raises(pytest.skip.Exception, match="no such kernel"):
        run_ranks(lambda: pytest.skip("no such kernel"), world_size=2)


def test_wrong_calls_are_refused():
    with pytest.raises(ValueError, match="tp must be a positive integer, got 0"):
        run_ranks(print, tp=0)
    with pytest.raises(ValueError, match="either world_size or a layout"):
        run_ranks(print, world_size=2, cp=2)
    with pytest.raises(TypeError, match="inside the function"):
        run_ranks(print, threading.Lock(), world_size=2)


class TestOnThreeRanks(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("offset", [0, 5])
    def test_parameters_arrive(self, offset):
        judge_expression(sum_of_ranks(offset) == 3 + 3 * offset)

    def test_ranks_share_fixtures(self, tmp_path):
        (tmp_path / str(dist.get_rank())).touch()
        dist.barrier()
        assert len(list(tmp_path.iterdir())) == 3
