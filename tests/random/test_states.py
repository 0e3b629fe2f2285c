import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.random import (
    RandomStates,
    branch_random_state,
    get_current_random_state,
    get_synced_random_state,
    per_replica,
    set_random_seed,
    set_random_state,
)
from mindspeed_mm.testing import run_ranks


def draw():
    return random.random(), np.random.normal(), torch.rand(()).item()


def state_of(seed):
    set_random_seed(seed)
    return get_current_random_state()


def test_a_snapshot_draws_nothing_and_replays():
    state = state_of(1)
    assert state == get_current_random_state()
    first = draw()
    set_random_state(state)
    assert draw() == first
    assert state != "a state"


@pytest.mark.parametrize("advance", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_each_generator_counts_in_a_comparison(advance):
    state = state_of(1)
    advance()
    assert state != get_current_random_state()


def test_the_device_generator_is_seeded_saved_and_restored(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(backends.generators, "_accelerator_generator", lambda device: generator)
    state = state_of(5)
    assert generator.initial_seed() == 5
    first = torch.rand(3, generator=generator)
    assert state != get_current_random_state()
    set_random_state(state)
    assert torch.equal(torch.rand(3, generator=generator), first)


def test_the_names_of_random_states_are_fixed():
    one, two = state_of(1), state_of(2)
    given = {"a": one}
    states = RandomStates(given)
    states["a"] = two
    assert (states["a"], given["a"], list(states)) == (two, one, ["a"])
    assert states == RandomStates({"a": state_of(2)})
    with pytest.raises(ValueError, match="cannot be added"):
        states["b"] = one
    with pytest.raises(ValueError, match="cannot be deleted"):
        del states["a"]
    with pytest.raises(ValueError, match="got 'a' and a int"):
        states["a"] = 3
    with pytest.raises(ValueError, match="got 1 and a RandomState"):
        RandomStates({1: one})


def test_a_branch_continues_its_own_stream_even_after_an_error():
    start = state_of(1)
    expected = [draw(), draw()]
    states, outer = RandomStates({"a": start}), state_of(2)
    with pytest.raises(KeyError), branch_random_state(states, "a", enabled=True):
        assert draw() == expected[0]
        assert states["a"] == start
        raise KeyError
    assert get_current_random_state() == outer
    with branch_random_state(states, "a", enabled=True):
        assert draw() == expected[1]
    stored = states["a"]
    with branch_random_state(states, "a", enabled=False):
        draw()
    assert states["a"] == stored
    assert get_current_random_state() != outer


@pytest.mark.parametrize(
    ("axis", "layout", "sources"),
    [("tp", "dp", [0, 0, 2, 2]), ("dp", "tp", [0, 1, 0, 1]), ("pp", "tp", [0, 1, 0, 1])],
)
def test_syncing_gives_the_state_of_each_groups_first_rank(axis, layout, sources):
    def next_draws(parallel):
        own = state_of(dist.get_rank())
        synced = get_synced_random_state(own, getattr(parallel, f"{axis}_pg"))
        assert get_current_random_state() == own
        set_random_state(synced)
        return synced, draw()

    results = run_ranks(next_draws, **{axis: 2, layout: 2})
    assert results == [(state_of(source), draw()) for source in sources]


def test_per_replica_draws_differ_between_replicas_only():
    def draws(parallel):
        with per_replica():
            first = draw()
            torch.rand(1 + dist.get_rank())
        with per_replica():
            second = draw()
        return first, second, draw()

    a, b, c, d = run_ranks(draws, tp=2, dp=2)
    assert (a, c) == (b, d)
    assert len({*a[0], *a[1], *c[0], *c[1]}) == 12
    assert a[2] == c[2]
