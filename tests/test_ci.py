"""The scripts in ci/, as far as they go without an accelerator."""

import json
import os
import shutil
import subprocess
import zipfile
from xml.etree import ElementTree

import pytest

from mindspeed_mm.cli._acceptance.all_checks import CHECKS
from tests.processes import ROOT, run

# pip reads the second as "build isolation: off".
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "HF_HUB_OFFLINE": "1"}
# `make test-slow PYTEST_ARGS=...` must not reach the make and the pytest that a script starts.
ON_ITS_OWN = {"MAKEFLAGS": "", "PYTEST_ADDOPTS": ""}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def noted_steps(tmp_path):
    """Run a script whose programs only note their arguments, and fail if those hold `failing`."""
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    log = tmp_path / "log"
    note = f'echo "$MINDSPEED_MM_DEVICE|$CANN|$*" >> {log}; [[ "$*" != *"$FAILING"* ]]'
    for program in ("python3", "make"):
        write_script(tmp_path / "bin" / program, note)
    for program in ("nvidia-smi", "npu-smi"):
        write_script(tmp_path / "bin" / program, "true")

    def call(script, failing="nothing", **variables):
        log.write_text("")
        path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables |= {"PATH": path, "FAILING": failing, "ASCEND_ROOT": str(tmp_path / "Ascend")}
        command = [tmp_path / "ci" / script]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        return done, [line.split("|") for line in log.read_text().splitlines()]

    return call


def test_the_devices_take_the_steps_of_the_rehearsal(noted_steps, tmp_path):
    write_script(tmp_path / "Ascend/cann/set_env.sh", "true")
    _, rehearsed = noted_steps("rehearsal.sh")
    assert sum(" verify " in arguments for *_, arguments in rehearsed) == 5
    for script, device in (("gpu8.sh", "cuda"), ("npu8.sh", "npu")):
        done, steps = noted_steps(script)
        assert done.returncode == 0, done.stderr
        assert steps == [[device, *rest] for _, *rest in rehearsed]


@pytest.mark.parametrize("script", ["gpu8.sh", "gpu1.sh"])
def test_a_failing_step_fails_the_script_after_the_others_have_run(script, noted_steps):
    _, all_steps = noted_steps(script)
    done, steps = noted_steps(script, failing="--tp 2 --cp 2")
    assert (done.returncode, steps) == (1, all_steps)
    assert "These steps failed: verify-" in done.stderr


def test_nothing_is_installed_on_a_runner_without_torch(noted_steps):
    done, steps = noted_steps("gpu8.sh", failing="import torch")
    assert (done.returncode, len(steps)) == (1, 1)


def test_cann_is_found_in_its_new_place_its_old_one_or_a_named_one(noted_steps, tmp_path):
    done, steps = noted_steps("npu8.sh")
    assert (done.returncode, steps) == (1, [])
    assert "Set ASCEND_SET_ENV" in done.stderr
    for place in ("ascend-toolkit", "cann"):
        write_script(tmp_path / "Ascend" / place / "set_env.sh", f"export CANN={place}$UNSET")
        assert noted_steps("npu8.sh")[1][0][1] == place
    named = tmp_path / "elsewhere.sh"
    assert noted_steps("npu8.sh", ASCEND_SET_ENV=str(named))[0].returncode == 1
    write_script(named, "export CANN=named")
    assert noted_steps("npu8.sh", ASCEND_SET_ENV=str(named))[1][0][1] == "named"


def write_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "torch_npu"])
def test_installing_fails_rather_than_change_torch(name, scripts, tmp_path):
    project, python = tmp_path / "project", scripts / "python"
    project.mkdir()
    shutil.copy(ROOT / "Makefile", project)
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "p"\nversion = "1"\noptional-dependencies = {{dev = ["{name}>=99"]}}\n'
    )
    for version in ("1+cpu", "99"):
        write_wheel(tmp_path, name, version)
    variables = OFFLINE | ON_ITS_OWN | {"PIP_FIND_LINKS": str(tmp_path), "PIP_CONSTRAINT": ""}
    run(python, "-m", "pip", "install", f"{name}==1+cpu", cwd=project, **variables)
    with pytest.raises(AssertionError, match="ResolutionImpossible"):
        run("make", "install", f"PYTHON={python}", cwd=project, **variables)
    assert "Version: 1+cpu" in run(python, "-m", "pip", "show", name, cwd=project)


@pytest.mark.slow
def test_the_rehearsal_runs_from_start_to_end(clone, scripts, tmp_path):
    reports = tmp_path / "the reports"
    variables = OFFLINE | ON_ITS_OWN | {"PYTHON": str(scripts / "python"), "REPORTS": str(reports)}
    assert "All steps passed." in run(clone / "ci/rehearsal.sh", cwd=tmp_path, **variables)

    runs = {file.stem: json.loads(file.read_text()) for file in reports.glob("*.json")}
    assert len(runs) == 5 and all(each["ok"] for each in runs.values())
    statuses = [case["status"] for case in runs["verify-tp2-cp4"]["cases"]]
    assert statuses == ["passed"] * 4 * len(CHECKS)
    tests = ElementTree.parse(reports / "parity-tests.xml").findall(".//testcase")
    ran = {test.get("classname").split(".")[1] for test in tests if test.find("skipped") is None}
    assert ran == {"attention", "layers", "models", "parallel", "training", "test_reference_case"}
