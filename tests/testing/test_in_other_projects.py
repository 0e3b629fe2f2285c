"""The kit as users meet it: in a project of their own, with pytest's default import mode."""

import subprocess
import sys

import psutil

from tests.processes import environment, pids_in, running, wait_until

USERS_TESTS = """
import pytest
import torch
import torch.distributed as dist
from neighbour import WIDTH

from mindspeed_mm.testing import DistributedTest, judge_expression


class Checks:
    def test_inherited(self):
        assert dist.get_world_size() in (1, 3)


class TestMine(Checks, DistributedTest):
    world_size = (1, 3)

    @pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.skip)])
    def test_golden(self, golden, size):
        golden(torch.ones(WIDTH, size))

    def test_skips_itself(self):
        pytest.skip("on the ranks")

    def test_fails(self):
        judge_expression(dist.get_rank() < 2)
"""

HANGING_SCRIPT = """
import os, pathlib, subprocess, sys, time
from mindspeed_mm.testing import run_ranks


def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    for pid in (os.getpid(), child.pid):
        pathlib.Path(f"{pid}.pid").touch()
    time.sleep(300)


run_ranks(hang, world_size=2)
"""


def test_a_users_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "neighbour.py").write_text("WIDTH = 3")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "mindspeed_mm.testing.plugin",
        "--update-golden",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=200
    )
    assert "1 failed, 2 passed, 2 skipped" in done.stdout, done.stdout + done.stderr
    assert "Rank 2 of 3 failed" in done.stdout
    assert "judge_expression(dist.get_rank() < 2)" in done.stdout
    assert (tmp_path / "golden/test_mine/TestMine.test_golden[1].safetensors").exists()


def test_nothing_is_left_when_the_caller_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(HANGING_SCRIPT)
    variables = environment() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=variables) as script:
        try:
            wait_until(lambda: len(pids_in(tmp_path)) == 4)
            family = psutil.Process(script.pid).children(recursive=True)
            assert list(tmp_path.glob("mindspeed-mm-*"))
        finally:
            script.kill()
    wait_until(lambda: not any(running(member.pid) for member in family))
    assert not list(tmp_path.glob("mindspeed-mm-*"))
