"""`make demo`, as users run it."""

import re
import subprocess
import sys

import pytest
import skimage.data
from PIL import ExifTags, Image

from tests.processes import ROOT, environment

pytestmark = pytest.mark.slow


def demo(*arguments):
    command = [sys.executable, ROOT / "examples/classify_image.py", *arguments]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)


def test_the_sample_photograph_on_8_ranks():
    done = demo()
    assert done.returncode == 0, done.stderr
    assert re.search(r"label\s+[\d.]+%\s+Egyptian cat", done.stdout)
    shares = re.findall(r"(\d+) \(\d+ to \d+\) +(\d+) \(\d+ to \d+\)", done.stdout)
    assert [sum(map(int, column)) for column in zip(*shares, strict=True)] == [197, 12]
    assert len(shares) == 8
    assert float(re.search(r"from transformers: (\S+)", done.stdout)[1]) < 1e-3


def test_a_photograph_that_a_phone_saved_sideways(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "[red] 咖啡.jpg"
    Image.fromarray(skimage.data.coffee()).rotate(90, expand=True).save(path, exif=exif)
    done = demo(path, "--tp", "1", "--cp", "1")
    assert done.returncode == 0, done.stderr
    assert str(path) in done.stdout
    assert re.search(r"label\s+[\d.]+%\s+espresso", done.stdout)


def test_a_file_that_is_no_image():
    done = demo(__file__)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "cannot be read" in line
