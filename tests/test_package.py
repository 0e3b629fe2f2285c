"""Install the package as users do, and run it outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from mindspeed_mm import __version__
from tests.processes import ROOT

pytestmark = pytest.mark.slow

USERS_TEST = """
import torch

def test_it(golden):
    golden(torch.ones(3))
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository with the checkout's present files, and none of its build products."""
    folder = tmp_path / "clone"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", cwd=folder)
    return folder


@pytest.fixture
def scripts(tmp_path):
    """The bin/ of a new environment that borrows our dependencies instead of downloading them."""
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return tmp_path / "env" / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_verifies_itself(source, clone, scripts, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=clone)  # by way of an sdist
        (requirement,) = clone.glob("dist/*.whl")
    else:
        requirement = f"git+{clone.as_uri()}"
    away, python = tmp_path / "away", scripts / "python"
    away.mkdir()
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, requirement, cwd=away)

    where = run(python, "-c", "import mindspeed_mm; print(mindspeed_mm.__file__)", cwd=away)
    assert where.startswith(str(scripts.parent))
    assert __version__ in run(scripts / "mindspeed-mm", "--version", cwd=away)
    table = run(scripts / "mindspeed-mm", "verify", "--cp", "2", "--dtype", "float32", cwd=away)
    assert " passed, 0 failed" in table

    (away / "test_it.py").write_text(USERS_TEST)
    assert "1 passed" in run(python, "-m", "pytest", "--update-golden", cwd=away)
    # Our own suite names the plugin, which must not register it a second time.
    assert "1 passed" in run(python, "-m", "pytest", "-p", "mindspeed_mm.testing.plugin", cwd=away)
