from unittest import mock

import torch
import torch.distributed as dist

from mindspeed_mm.cli import main
from mindspeed_mm.testing import run_ranks
from tests.processes import without_gloo

DOCTOR = ["doctor", "--device", "cpu"]


def test_it_shows_versions_kernels_and_connections(capsys):
    assert run_ranks(main, DOCTOR, world_size=3) == [0] * 3
    out = without_gloo(capsys.readouterr().out)
    assert out.count("Software") == 1
    assert torch.__version__ in out
    assert "cpu_flash" in out
    assert "quadratic: " in out
    assert "gloo side group, uneven all-to-all: ok" in out
    assert out.count(": ok") == 7


def test_a_wrong_sum_on_one_rank_fails_on_all(capsys):
    all_reduce = dist.all_reduce

    def garbled(tensor, group):
        all_reduce(tensor, group=group)
        tensor += dist.get_rank()

    def examine():
        with mock.patch.object(dist, "all_reduce", garbled):
            return main(DOCTOR)

    assert run_ranks(examine, world_size=2) == [1, 1]
    assert "all-reduce: FAIL" in capsys.readouterr().out


def test_ranks_that_cannot_connect_get_a_hint(capsys):
    def examine():
        with mock.patch.object(dist, "new_group", side_effect=RuntimeError("connection refused")):
            try:
                main(DOCTOR)
            except SystemExit as stop:
                return stop.code

    assert run_ranks(examine, world_size=2) == [1, 1]
    out, err = capsys.readouterr()
    assert "cpu_flash" in out
    assert "connection refused" in err
    assert "GLOO_SOCKET_IFNAME" in err
