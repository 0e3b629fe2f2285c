"""`doctor` where the real torch_npu makes `import torch` fail."""

import subprocess
import sys

from tests.dry_run import dry_environment
from tests.processes import ROOT, environment


def error_of_doctor(*folders):
    path = ":".join(map(str, [*folders, ROOT, dry_environment()["PYTHONPATH"]]))
    command = [sys.executable, "-m", "mindspeed_mm.cli", "doctor"]
    variables = environment() | {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_without_cann():
    error = error_of_doctor()
    assert "libhccl.so" in error
    assert "set_env.sh" in error


def test_beside_a_cuda_build_of_torch(tmp_path):
    # A plugin that torch loads before torch_npu makes this build claim what a CUDA build does.
    (info := tmp_path / "claim-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: claim\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nclaim = claim:load\n")
    (tmp_path / "claim.py").write_text(
        "import torch\ndef load(): torch._C._get_accelerator = lambda: torch.device('cuda')\n"
    )
    error = error_of_doctor(tmp_path)
    assert "needs a CPU build of torch" in error
    assert "--index-url https://download.pytorch.org/whl/cpu" in error
