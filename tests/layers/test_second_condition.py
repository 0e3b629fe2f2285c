"""A block's `second_condition` gives the results of a condition per token."""

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models.common.diffusion import DualStreamBlock, SingleStreamBlock
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import randomise


def compare(parallel, dim):
    torch.manual_seed(0)
    first, second = torch.randn(2, 3, 16).double()
    x, text, chosen = (
        parallel.split_sequence(whole, 0).transpose(0, dim)
        for whole in (*(torch.randn(n, 3, 16).double() for n in (7, 5)), torch.rand(7, 3, 1) < 0.5)
    )
    per_token = torch.where(chosen, second.unsqueeze(dim), first.unsqueeze(dim))
    single, dual = (
        randomise(block(16, 2, 24, parallel=parallel, sequence_dim=dim)).double()
        for block in (SingleStreamBlock, DualStreamBlock)
    )
    assert_close(single(x, first, second_condition=(second, chosen)), single(x, per_token))
    assert_close(
        dual(x, text, first, second_condition=(second, chosen)),
        dual(x, text, per_token, text_condition=first),
    )


@pytest.mark.parametrize("sequence_dim", [0, 1])
def test_on_one_device(sequence_dim):
    compare(ParallelContext.single_device(), sequence_dim)


@pytest.mark.slow
def test_on_ranks_that_are_given_no_partition():
    run_ranks(compare, 1, tp=2, cp=2)


def test_a_wrong_shape_is_named():
    block = SingleStreamBlock(16, 2, 24, parallel=ParallelContext.single_device())
    condition, chosen = torch.ones(3, 16), torch.ones(7, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"second_condition has the shapes \[3, 16\] and \[7\]"):
        block(torch.ones(7, 3, 16), condition, second_condition=(condition, chosen))
