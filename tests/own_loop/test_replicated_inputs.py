"""The comparison of what the ranks of a replica must all hold."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.parallel.consistency.checksums import checksum
from mindspeed_mm.parallel.replicated import ReplicatedInputs
from mindspeed_mm.testing import run_ranks

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def alike(a, b):
    return checksum(a, read=True).matches(checksum(b, read=True))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int64, torch.uint8, torch.bool])
def test_a_checksum_follows_values_and_their_order_but_not_strides(dtype):
    x = (torch.arange(35 * 41).view(35, 41) % 3).to(dtype)
    assert alike(x, x.T.contiguous().T)
    assert not alike(x, x.flip(0))
    assert not alike(x, x.roll(1, 1))
    assert not alike(x, x.view(41, 35))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_is_no_difference(dtype):
    x = torch.randn(50, 70, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert alike(x, x * (1 + torch.finfo(dtype).eps))


def test_the_lowest_numbers_of_a_mask_drown_nothing():
    mask = torch.tensor([torch.finfo(torch.float32).min, -torch.inf, torch.nan, 0.5, 0.25])
    assert alike(mask, mask.clone())
    assert not alike(mask, mask[[0, 1, 2, 4, 3]])
    assert not alike(mask, mask[[3, 1, 2, 0, 4]])


def test_nested_values_and_huge_tensors():
    value = {"grid": [(1, 2), torch.ones(3)], "keep": None}
    assert alike(value, {"keep": None, "grid": ([1, 2], torch.ones(3))})
    assert not alike(value, value | {"keep": 0})
    assert not alike(value, value | {"grid": [(1, 2), torch.zeros(3)]})
    assert not alike(list(range(20)), [*range(19), 0])
    row = torch.arange(2**16) > 100
    assert not alike(row.expand(2**16, -1), (~row).expand(2**16, -1))


def calls_that_raise(parallel, inputs, count):
    """Before each of `count` right calls, try a wrong one on a copy."""
    raised = []
    for call in range(1, count + 1):
        try:
            ids = torch.tensor([dist.get_rank()])
            copy.deepcopy(inputs).compare(parallel, {"same": torch.ones(2), "ids": ids})
        except ValueError as error:
            assert "input ids differs" in str(error) and "data loader" in str(error)
            assert "[0] on rank 0, but [1] torch.int64 holding [1] on rank 1" in str(error)
            raised.append(call)
        inputs.compare(parallel, {})
    return raised


@pytest.mark.parametrize(("always", "calls"), [(False, [1, 2, 4, 8]), (True, [*range(1, 10)])])
def test_which_calls_compare_elements(always, calls):
    def program(parallel):
        return calls_that_raise(parallel, ReplicatedInputs(), 9)

    assert run_ranks(program, cp=2, always_compare_inputs=always) == [calls, calls]


def test_recomputation_does_not_count():
    def program(parallel):
        inputs = ReplicatedInputs()

        def square(x):
            inputs.compare(parallel, {"x": x})
            return x * x

        checkpoint(square, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
        return calls_that_raise(parallel, inputs, 4)

    assert run_ranks(program, cp=2) == [[1, 3], [1, 3]]


def test_a_call_is_one_message_which_always_compares_shapes_and_scalars():
    def program(parallel):
        inputs, rank = ReplicatedInputs(), dist.get_rank()
        given = {"text": torch.randn(5, 3), "plan": torch.empty(3, device="meta"), "keep": 1}
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
            for _ in range(4):
                assert list(inputs.compare(parallel, given, lambda: (rank, {}))) == [0, 1]
        assert sent.call_count <= 4
        with pytest.raises(ValueError, match=r"keep differs .* 0 on rank 0, but 1 on rank 1"):
            inputs.compare(parallel, given | {"keep": rank})
        with pytest.raises(ValueError, match=r"mask differs .* None on rank 0, but \[2\]"):
            inputs.compare(parallel, given | ({"mask": torch.ones(2)} if rank else {}))

    run_ranks(program, cp=2)


def test_inputs_that_only_one_axis_shares():
    def program(parallel):
        by_cp, by_tp = ({"x": torch.tensor(1.0 + r)} for r in (parallel.cp_rank, parallel.tp_rank))
        ReplicatedInputs().compare(parallel, {}, along_tp=by_cp, along_cp=by_tp)
        with pytest.raises(ValueError, match=r"rank 0, but .* rank 2. The ranks of one CP group"):
            ReplicatedInputs().compare(parallel, {}, along_cp=by_cp)
        with pytest.raises(ValueError, match=r"rank 0, but .* rank 1. The ranks of one TP group"):
            ReplicatedInputs().compare(parallel, {}, along_tp=by_tp)

    run_ranks(program, tp=2, cp=2)
