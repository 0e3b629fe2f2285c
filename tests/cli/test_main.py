import subprocess
import sys

import pytest

from mindspeed_mm.cli import COMMANDS, main, one_line_errors
from tests.processes import environment


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mindspeed_mm.cli", "--help"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert "torch" not in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: mindspeed-mm {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("verify --tp 0", 2, "'0' is not a whole number of 1 or more"),
        ("verify --tp 100 --cp 100", 1, "needs 10000 ranks"),
        ("verify --cp 4 --ulysses-degree-in-cp 2 --device cpu", 1, "ulysses_degree_in_cp=2"),
        ("verify --device cpu --distributed-backend nccl", 1, "nccl does not serve cpu"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(line, code, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == code
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"), [("--tp 2", "world has 3 rank"), ("--dp 2", "job has 3 ranks")]
)
def test_a_layout_must_fit_the_launched_job(flags, message, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(SystemExit, match="1"):
        main(["verify", *flags.split()])
    assert message in capsys.readouterr().err


def test_a_missing_package_names_its_extra(capsys):
    with pytest.raises(SystemExit, match="1"), one_line_errors("program"):
        raise ModuleNotFoundError(name="tritonclient.grpc")
    assert 'pip install ".[serve]"' in capsys.readouterr().err


def test_the_traceback_can_be_had(monkeypatch):
    monkeypatch.setenv("MINDSPEED_MM_TRACEBACK", "1")
    with pytest.raises(ValueError, match="needs 10000 ranks"):
        main(["verify", "--tp", "10000"])
