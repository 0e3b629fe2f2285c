"""The kit as users meet it: in a project of their own, with pytest's default import mode."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.processes import environment, pids_in, running, wait_until

USERS_TESTS = """
import threading
import warnings

import neighbour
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


@pytest.fixture
def lock():
    return threading.Lock()


class TestWithPytest(DistributedTest):
    def test_warns(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        warnings.warn(f"{neighbour.side(0)} is slow")

    def test_covers(self):
        neighbour.side(dist.get_rank())

    def test_takes_a_lock(self, tmp_path, lock):
        pass
"""

NEIGHBOUR = """WIDTH = 3
def side(rank):
    if rank == 0:
        return "left"
    if rank == 1:
        return "right"
    return "never"
"""

OWN_FLAG = """
def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true")
"""

OWN_CHOICE = """
def pytest_addoption(parser):
    parser.getgroup("theirs").addoption("--update-golden", default="no")
"""

READS_OPTION = """
from mindspeed_mm.testing.options import updates_golden

def test_it(pytestconfig):
    print("seen:", pytestconfig.getoption("--update-golden"), updates_golden(pytestconfig))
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

# pytest rewrites the asserts of every package that has a plugin, as ours does.
USES_A_REWRITTEN_PACKAGE = """
import pytest
from mindspeed_mm.testing import run_ranks

pytest.register_assert_rewrite("shop")


def test_it():
    from shop import Item

    assert run_ranks(lambda: Item is __import__("shop").Item, world_size=1) == [True]
"""


OURS = ["-p", "mindspeed_mm.testing.plugin"]


def run_pytest(folder, *options, **variables):
    command = [sys.executable, "-m", "pytest", *options]
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment() | variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    return done.stdout + done.stderr


def test_a_users_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    coverage = ["--cov=neighbour", "--cov-branch", "--cov-report=json"]
    output = run_pytest(tmp_path, *OURS, "--update-golden", *coverage)
    assert "2 failed, 4 passed, 2 skipped, 1 warning" in output, output
    assert "Rank 2 of 3 failed" in output
    assert "judge_expression(dist.get_rank() < 2)" in output
    assert (tmp_path / "golden/test_mine/TestMine.test_golden[1].safetensors").exists()
    assert output.count("UserWarning: left is slow") == 1
    assert "pickled copy of the fixture `lock`" in output
    measured = json.loads((tmp_path / "coverage.json").read_text())["files"]["neighbour.py"]
    assert (measured["missing_lines"], measured["missing_branches"]) == ([7], [[5, 7]])


def test_a_rank_loads_a_module_once_if_its_package_imports_it(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/item.py").write_text("class Item: ...")
    (tmp_path / "shop/__init__.py").write_text("from .item import Item")
    (tmp_path / "test_it.py").write_text(USES_A_REWRITTEN_PACKAGE)
    output = run_pytest(tmp_path, *OURS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in output, output


@pytest.mark.parametrize(
    ("file", "text", "options", "seen"),
    [
        ("conftest.py", OWN_FLAG, [*OURS, "--update-golden"], "True True"),
        ("conftest.py", OWN_CHOICE, OURS, "no False"),
        ("conftest.py", OWN_CHOICE, [*OURS, "--update-golden=all"], "all False"),
        ("deep/conftest.py", OWN_FLAG, [*OURS, "--update-golden"], "True True"),
        ("theirs.py", OWN_CHOICE, ["-p", "theirs", *OURS, "--update-golden=all"], "all False"),
        (
            "theirs.py",
            OWN_CHOICE,
            [*OURS, "-p", "theirs", "--mindspeed-mm-update-golden"],
            "no True",
        ),
    ],
    ids=["root flag", "root choice", "root value", "nested", "earlier plugin", "later plugin"],
)
def test_a_project_keeps_its_own_update_golden(file, text, options, seen, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/test_it.py").write_text(READS_OPTION)
    (tmp_path / file).write_text(text)
    output = run_pytest(tmp_path, "-s", *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert f"seen: {seen}" in output, output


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
