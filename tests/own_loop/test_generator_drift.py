"""Ranks whose CPU generators have drifted apart get an error, and not different draws."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mindspeed_mm.models.common.diffusion import SingleStreamBlock
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import (
    per_replica,
    rand_per_sample,
    randint_per_sample,
    randn_like,
    set_random_seed,
)
from mindspeed_mm.testing import run_ranks

DRIFT = "random state .*set_random_seed.* generator .* torch's dropout .*per_replica"


def own_draw():
    with per_replica():
        return torch.rand(2)


def test_draws_after_torchs_dropout_on_uneven_shards():
    def program(parallel):
        x = parallel.split_sequence(torch.ones(7, 2, 8), 0)
        F.dropout(x)
        for draw in (
            lambda: rand_per_sample(8),
            lambda: randint_per_sample(1000, 8),
            lambda: randn_like(x),
            lambda: Dropout(0.5)(x),
        ):
            with pytest.raises(ValueError, match=DRIFT):
                draw()

    run_ranks(program, cp=2)


def test_the_remedies_give_the_draws_of_one_device():
    def draws(parallel):
        set_random_seed(3)
        x = parallel.split_sequence(torch.ones(7, 2, 8), 0)
        with per_replica(parallel=parallel):
            F.dropout(x)
        first = rand_per_sample(8, parallel=parallel)
        Dropout(0.5, parallel=parallel)(x)
        return first, rand_per_sample(8, parallel=parallel)

    expected = draws(ParallelContext.single_device())
    assert_close(run_ranks(draws, cp=2), [expected, expected], rtol=0, atol=0)


def test_a_draw_with_a_partition_sends_nothing_and_the_next_gather_compares_it():
    def program(parallel):
        x, block = parallel.split_sequence(torch.ones(7, 2, 8), 0), SingleStreamBlock(8, 2, 12)
        F.dropout(x)
        with mock.patch.object(parallel, "gather_reports", side_effect=AssertionError):
            Dropout(0.5)(x, partition=parallel.partition(7))
            randn_like(x, partition=parallel.partition(7))
            own_draw()
        with pytest.raises(ValueError, match=r"last 3 draw\(s\).* generator"):
            block(x, torch.ones(2, 8))
        block(x, torch.ones(2, 8))  # drift is no error while nothing is drawn

    run_ranks(program, cp=2)


@pytest.mark.parametrize(("always", "messages"), [(False, 4), (True, 12)])
def test_only_a_sample_of_the_draws_sends_a_message(always, messages):
    def program(parallel):
        with mock.patch.object(parallel, "gather_reports", wraps=parallel.gather_reports) as spy:
            for _ in range(12):
                rand_per_sample(2)
        return spy.call_count

    assert run_ranks(program, cp=2, always_compare_inputs=always) == [messages] * 2
