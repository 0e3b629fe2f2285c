"""`golden.module` catches each planted regression, and names the block that has it."""

import dataclasses
from functools import partial

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock
from mindspeed_mm.testing import assert_matches_one_device
from mindspeed_mm.testing.golden.checker import Golden
from tests.testing.planted import AUTOCASTS, IN_A_LAYOUT, ON_ONE_DEVICE, Model, arguments

FAULTS = (*IN_A_LAYOUT, *ON_ONE_DEVICE, *AUTOCASTS)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Return the fixture of a plain run, once the sound model is recorded at that depth."""
    done, folder = set(), tmp_path_factory.mktemp("golden")

    def with_recording(depth, dtype):
        golden = Golden(folder, f"depth {depth}", None)
        if (depth, dtype) not in done:
            done.add((depth, dtype))
            record = dataclasses.replace(golden, update_log=tmp_path_factory.mktemp("log"))
            record.module(partial(Model, depth), **arguments(), dtype=dtype)
        return golden

    return with_recording


def first_line(call, depth, fault, at, **options):
    with pytest.raises(AssertionError) as caught:
        call(partial(Model, depth, fault, at), **arguments(), **options)
    lines = str(caught.value).splitlines()
    assert len(lines) <= 12
    return lines[0]


@pytest.mark.parametrize(
    ("fault", "blamed"),
    [
        ("dropped bias", "first module whose output differs is blocks.1.pool (Linear)."),
        ("eps", "first module whose output differs is blocks.1.norm2 (Norm)."),
        ("detached gate", "last module whose gradient differs is blocks.1.modulation (Linear)."),
        ("autocast around an operator", "first module whose dtype differs is blocks.1 (Block)."),
    ],
)
def test_the_recording_names_the_module(recorded, fault, blamed):
    golden = recorded(3, torch.float32)
    assert first_line(golden.module, 3, fault, 1, dtype=torch.float32) == f"The {blamed}"


def test_the_layout_names_the_module(recorded):
    golden, options = recorded(3, torch.bfloat16), {"dtype": torch.bfloat16, "tp": 2, "cp": 2}
    line = first_line(golden.module, 3, "mean of own tokens", 1, **options)
    assert line == "The first module whose output differs is blocks.1.pool (Linear)."


def test_parity_names_the_module():
    line = first_line(assert_matches_one_device, 2, "table of own tokens", 1, cp=2, perturb=0.1)
    assert line.startswith("The first module whose output differs is blocks.1.attn.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "dtype"),
    [(fault, torch.float32) for fault in FAULTS]
    + [(fault, torch.bfloat16) for fault in FAULTS if fault not in AUTOCASTS]
    + [(fault, torch.float16) for fault in AUTOCASTS],
    ids=str,
)
def test_a_regression_in_one_of_12_blocks_on_8_ranks(recorded, fault, dtype):
    at = 1 + FAULTS.index(fault) * 7 % 10
    line = first_line(recorded(12, dtype).module, 12, fault, at, dtype=dtype, tp=2, cp=4)
    assert f" is blocks.{at}." in line or f" is blocks.{at} " in line


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("depth", [4, 48])
def test_the_unchanged_model_passes_on_8_ranks(record, depth, dtype):
    output = record.module(partial(Model, depth), **arguments(), dtype=dtype, tp=2, cp=4)
    assert (output.shape, output.dtype) == ((37, 2, 8), dtype)


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block(32, 4, 64, qk_norm="rmsnorm") for _ in range(30))

    def forward(self, x, text, condition):
        for block in self.blocks:
            result = block(x, text, condition)
            x, text = result if isinstance(result, tuple) else (result, text)
        return x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "condition"), [(DiTBlock, (2, 6, 32)), (DualStreamBlock, (2, 32))]
)
def test_a_recording_of_30_blocks_is_small(record, tmp_path, block, condition):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(s, generator=generator) for s in ((9, 2, 32), (5, 2, 32), condition)]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        record.module(partial(Stack, block), inputs, dtype=dtype)
    (file,) = tmp_path.iterdir()
    assert file.stat().st_size < 200_000
