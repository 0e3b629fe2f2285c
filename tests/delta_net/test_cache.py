"""Calls that go on from a cache."""

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.testing import run_ranks
from tests.delta_net.cache import Cache
from tests.delta_net.cases import DIM, EXACT, Case
from tests.delta_net.written_out import layer_written_out
from tests.stand_ins import stand_in
from tests.stand_ins.fla import with_fla

# The tokens that each of five sequences feeds in each step.
STEPS = [(1, 70, 2, 100, 1), (1, 1, 1, 1, 1), (3, 3, 3, 3, 3), (5, 1, 7, 1, 2), (1, 1, 1, 1, 1)]


@torch.inference_mode()
def in_steps(parallel, layer, sequences):
    cache, outputs = Cache(layer, len(sequences)), []
    pieces = [x.split(fed) for x, fed in zip(sequences, zip(*STEPS, strict=True), strict=True)]
    for lengths, *tokens in zip(STEPS, *pieces, strict=True):
        x = parallel.split_sequence(torch.cat(tokens), 0)
        out = layer(x, cache=cache.feeding(lengths))
        outputs.append(parallel.gather_sequence(out, 0).split(lengths))
    return [torch.cat(sequence) for sequence in zip(*outputs, strict=True)]


def draw():
    return [torch.randn(sum(fed), 1, DIM).double() for fed in zip(*STEPS, strict=True)]


def check_steps(parallel):
    for case in (Case(), Case(key_heads=1, ratio=1, taps=1)):
        layer, sequences = case.build(), draw()
        weights = full_state_dict(layer)
        expected = [layer_written_out(weights, x, case.key_heads) for x in sequences]
        assert_close(in_steps(parallel, layer, sequences), expected, **EXACT)


def test_steps_equal_one_call():
    check_steps(ParallelContext.single_device())


@pytest.mark.parametrize(
    "settings", [{"sequence_parallel": False}, {"schedule": Schedule(overlap=True)}], ids=str
)
def test_steps_equal_one_call_under_tp(settings):
    run_ranks(check_steps, tp=2, **settings, timeout=60)


def test_steps_on_flash_linear_attention():
    torch.manual_seed(0)
    layer, sequences = Case(key_width=8, value_width=16).build().half(), [x.half() for x in draw()]
    with stand_in("cuda") as calls, with_fla(calls):
        actual = torch.cat(in_steps(ParallelContext.single_device(), layer, sequences))
    expected = torch.cat([layer.float()(x.float()) for x in sequences])
    assert (actual - expected).norm() < 5e-3 * expected.norm()
    assert len({call.op for call in calls}) == 2


def test_a_sequence_of_nan_harms_no_other():
    layer, sequences = Case().build(), draw()
    sequences[1] *= torch.nan
    outputs = in_steps(ParallelContext.single_device(), layer, sequences)
    assert [bool(x.isnan().any()) for x in outputs] == [False, True, False, False, False]


def test_gradients_pass_through_a_cache_that_keeps_them():
    layer, x = Case().build(), torch.randn(9, 1, DIM).double().requires_grad_()
    cache = Cache(layer, 1)
    out = torch.cat([layer(part, cache=cache.feeding([len(part)])) for part in x.split([5, 1, 3])])
    actual, expected = (torch.autograd.grad(y.square().sum(), x) for y in (out, layer(x)))
    assert_close(actual, expected, **EXACT)


@pytest.mark.parametrize(("lengths", "batch"), [((2, 2), 1), ((5, 0), 1), ((2, 3), 2)])
def test_the_borders_must_fit_the_tokens(lengths, batch):
    layer = Case().build()
    with pytest.raises(ValueError, match="Lay the sequences end to end"):
        layer(torch.randn(5, batch, DIM).double(), cache=Cache(layer, 2).feeding(lengths))
