import dataclasses

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from mindspeed_mm.testing import run_ranks

X = torch.linspace(-1, 1, 24, dtype=torch.float64).reshape(2, 3, 4)


@pytest.fixture
def check(golden, tmp_path):
    return dataclasses.replace(golden, folder=tmp_path, test="case", ledger=None)


@pytest.fixture
def record(check, tmp_path_factory):
    return dataclasses.replace(check, ledger=tmp_path_factory.mktemp("ledger"))


def moved(x, index, step):
    x = x.clone()
    x[index] += step
    return x


def test_a_missing_recording_fails_and_is_not_written(check, tmp_path):
    with pytest.raises(AssertionError, match="--update-golden"):
        check(X)
    assert not list(tmp_path.iterdir())


def test_a_failure_says_where_and_by_how_much(record, check):
    record({"logits": X, "ids": torch.arange(3)})
    with pytest.raises(AssertionError) as caught:
        check({"logits": moved(X, (1, 2, 0), 0.25), "ids": torch.tensor([0, 1, 3])})
    message = str(caught.value)
    assert "output['logits']: 1 of 24 elements differ. The worst, at [1, 2, 0]" in message
    assert "off by 0.25" in message
    assert "output['ids']: 1 of 3" in message
    assert "source: the output of case" in message


@pytest.mark.parametrize(
    ("dtype", "too_much"),
    [(torch.float64, 1e-9), (torch.float32, 1e-3), (torch.float16, 2e-2), (torch.bfloat16, 0.1)],
)
def test_the_tolerance_suits_the_dtype(record, check, dtype, too_much):
    record(X)
    check(X.to(dtype))
    with pytest.raises(AssertionError):
        check(moved(X, (0, 0, 0), too_much).to(dtype))


@pytest.mark.parametrize(
    ("output", "complaint"),
    [
        (moved(X, (0, 1, 0), torch.nan), "is nan instead of"),
        (moved(X, (0, 1, 0), torch.inf), "is inf instead of"),
        (X.reshape(3, 2, 4), r"has shape \[3, 2, 4\], not \[2, 3, 4\]"),
        ((X, X), "output is missing"),
    ],
)
def test_odd_outputs_fail(record, check, output, complaint):
    record(X)
    with pytest.raises(AssertionError, match=complaint):
        check(output)


def test_a_sample_of_a_reference_is_recorded_with_its_origin(record, check, tmp_path):
    def written_out():
        return X

    record(X.bfloat16(), reference=written_out, sample=5)
    with safe_open(tmp_path / "case.safetensors", "pt") as file:
        assert file.metadata()["source"] == "written_out() in case"
        positions = file.get_tensor("output:positions")
        assert torch.equal(file.get_tensor("output"), X.flatten()[positions])
    index = [int(i) for i in torch.unravel_index(positions[3], X.shape)]
    check(X, reference=pytest.fail)
    with pytest.raises(AssertionError, match=rf"1 of 5 elements differ. The worst, at \{index}"):
        check(moved(X, tuple(index), 1))


def test_ranks_that_disagree_cannot_record(record):
    run_ranks(lambda: record(X, "same"), world_size=2)
    with pytest.raises(AssertionError, match="24 of 24 elements differ"):
        run_ranks(lambda: record(X + dist.get_rank(), "differs"), world_size=2)


def test_any_name_gets_a_file_of_its_own_in_the_folder(record, tmp_path):
    for step, name in enumerate(["../a b", "../a:b", "x" * 300]):
        record(X + step, name)
    assert len(list(tmp_path.iterdir())) == 3


def test_other_files_are_refused(check, tmp_path):
    path = tmp_path / "case.safetensors"
    save_file({"output": X}, path, {"format": "mindspeed-mm golden output", "version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        check(X)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="damaged"):
        check(X)
