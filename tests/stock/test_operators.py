"""Each rule against torch's own operator, in outputs and gradients."""

import math
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from mindspeed_mm import stock
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import run_ranks
from tests.stock.block import assert_equal, averaged, gradients, noise, sharded
from tests.stock.operator_cases import CASES

SHAPE = (5, 4, 7, 8)
LAYOUTS = ("even", "interleaved", 1, 2)  # a number is a length that leaves ranks with nothing


def written_out(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def evaluate(call, dim, layout, attend, weights, x, p):
    """Evaluate a line of `operator_cases`. The weights that it makes are added to `weights`."""
    seeds = count(1)

    def w(*shape):
        weights.append(noise(*shape, seed=next(seeds)).requires_grad_())
        return weights[-1]

    def ids(limit, *shape):
        return (noise(*shape, seed=next(seeds)).abs() * 1000).long() % limit

    def visible(*shape):
        return (ids(3, *shape) > 0) | (torch.arange(shape[-1]) == shape[-1] // 2)

    y = x.cos()
    if layout == "interleaved":  # the replicated half is distributed over all ranks again
        x = torch.cat([x.tensor_split(2, dim)[0], p.sin().tensor_split(2, dim)[1]], dim)
    names = {"torch": torch, "F": F, "index": np.s_, "assigned": assigned, "attend": attend}
    names |= {"x": x, "y": y, "p": p, "w": w, "ids": ids, "visible": visible}
    with torch.random.fork_rng(devices=[]):
        return tree_leaves(eval(call, names | dict(zip("abcd", x.shape, strict=True))))


def check(covered, call, dim, layout):
    is_short = isinstance(layout, int)
    shape = [layout if is_short and i == dim else size for i, size in enumerate(SHAPE)]
    ours, theirs = ([noise(*shape, seed=s).requires_grad_() for s in (50, 51)] for _ in range(2))
    try:
        expected = evaluate(call, dim, layout, written_out, theirs, *theirs)
        expected_gradients = gradients(expected, theirs)
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
        if is_short:  # too short for this call
            return
        raise
    model = sharded(partial(evaluate, call, dim, layout, F.scaled_dot_product_attention, ours), dim)
    actual = model(*ours)
    actual_gradients = averaged(gradients(actual, ours))
    assert_equal(actual, expected)
    assert_equal(actual_gradients, expected_gradients)
    if str(dim) in covered and not is_short:
        assert not stock.report(model, *ours[:2]).gathers_in_blocks


def check_all(_, trials):
    for trial in trials:
        try:
            check(*trial)
        except Exception as error:
            raise AssertionError(f"{trial[1]}, with dim {trial[2]} as {trial[3]}") from error


def every_trial(kind, dims=range(4)):
    return [(*case, dim, layout) for case in CASES[kind] for dim in dims for layout in LAYOUTS]


def some_trials(kind):
    """Each call runs interleaved and with empty ranks, along two of the dims that it covers."""
    trials = []
    for i, (covered, call) in enumerate(CASES[kind]):
        dims = [int(dim) for dim in covered.replace("-", "23")[-2:]]
        first, second = (2, 2) if kind == "attention" else (dims[i % 2], dims[i % 2 - 1])
        trials += [(covered, call, first, "interleaved"), (covered, call, second, 2)]
    return trials


@pytest.mark.parametrize("kind", CASES)
def test_operators_match_torch(kind):
    run_ranks(check_all, some_trials(kind), cp=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_operators_match_torch_along_every_dim_in_every_layout(kind):
    run_ranks(check_all, every_trial(kind), cp=3)


@pytest.mark.parametrize(
    "trials",
    [some_trials("attention")[::3], pytest.param(every_trial("attention"), marks=pytest.mark.slow)],
    ids=["some", "all"],
)
@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 3, "context_parallel_algo": "megatron_cp_algo"},
        {"cp": 4, "context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2},
    ],
    ids=["ring", "hybrid"],
)
def test_attention_on_a_ring_matches_its_formula(layout, trials):
    run_ranks(check_all, trials, **layout)


def dropped(parallel):
    def through(model, x):
        set_random_seed(7)
        return model(x)

    def interleaved(x, p):
        return F.dropout(torch.cat([x[:, :3], p[:, 3:]], 1), 0.4)

    results = []
    for x in (noise(3, 7, 5), noise(3, 2, 5)):
        results.append(through(Dropout(0.4, whole=True, sequence_dim=1), x))
        for model in (
            sharded(partial(F.dropout, p=0.4)),
            sharded(lambda x: F.dropout(x.clone(), 0.4, inplace=True)),
            partial(sharded(interleaved), x),
        ):
            assert_equal(through(model, x), results[-1])
    return results


def test_dropout_has_the_mask_of_our_layer_on_any_number_of_ranks():
    (expected,) = run_ranks(dropped)
    assert 0.2 < (expected[0] == 0).double().mean() < 0.6
    for cp in (2, 3):
        assert_equal(run_ranks(dropped, cp=cp), [expected] * cp)
