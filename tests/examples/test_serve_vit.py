import subprocess
import sys

import pytest

from tests.processes import ROOT, environment


@pytest.mark.slow
def test_vit_on_two_ranks_serves_transformers_logits():
    command = [sys.executable, ROOT / "examples" / "serve_vit.py", "--requests", "8"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " cat" in done.stdout and done.stdout.count("sync") == 3
