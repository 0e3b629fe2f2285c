"""`Ownership` against an array that names the owner of each position."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.stock.tensors.ownership import Ownership

RANKS = 3
RUNS = st.lists(st.tuples(st.integers(0, RANKS - 1), st.integers(1, 4)), min_size=1, max_size=5)
OWNERS = RUNS.map(lambda runs: [rank for rank, size in runs for _ in range(size)])


def ownership_of(owners):
    return Ownership.of([(int(rank), 1) for rank in owners], RANKS)


@given(OWNERS)
def test_it_knows_the_positions_of_each_rank(owners):
    ownership = ownership_of(owners)
    assert ownership.length == len(owners)
    assert ownership.is_in_rank_order == (owners == sorted(owners))
    for rank, spans in enumerate(ownership.spans):
        positions = [i for i, owner in enumerate(owners) if owner == rank]
        assert [i for span in spans for i in range(*span)] == positions
        assert ownership.partition.sizes[rank] == len(positions)


@given(OWNERS, st.data())
def test_it_finds_a_span_on_the_ranks(owners, data):
    start, stop = sorted(data.draw(st.integers(0, len(owners))) for _ in range(2))
    ownership, span = ownership_of(owners), Span(start, stop)
    assert ownership.sliced(span) is ownership_of(owners[start:stop])
    located = [(rank, i) for rank, piece in ownership.locate(span) for i in range(*piece)]
    assert located == [(owners[i], owners[:i].count(owners[i])) for i in range(start, stop)]
    for rank in range(RANKS):
        expected = Span(owners[:start].count(rank), owners[:stop].count(rank))
        assert ownership.local_span(span, rank) == expected


@given(OWNERS, OWNERS, st.integers(0, 3), st.integers(0, 3))
def test_derived_ownerships_are_those_of_the_derived_arrays(owners, others, m, n):
    ownership = ownership_of(owners)
    assert Ownership.joined(ownership, ownership_of(others)) is ownership_of(owners + others)
    assert ownership.scaled(n) is ownership_of(np.repeat(owners, n))
    assert ownership.tiled(n) is ownership_of(owners * n)
    assert ownership.extended(m, n) is ownership_of(np.pad(owners, (m, n), "edge"))


@given(OWNERS, st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_reshaped_dim_has_an_ownership_if_it_alone_decides_the_rank(owners, outer, inner, data):
    elements = np.tile(np.repeat(owners, inner), outer)
    shape = []
    for _ in range(2):
        rest = elements.size // math.prod(shape)
        shape.append(data.draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
    elements = elements.reshape(-1, *shape)
    decides = (elements == elements[:1, :, :1]).all()
    expected = ownership_of(elements[0, :, 0]) if decides else None
    assert ownership_of(owners).reshaped(inner, *shape) is expected


def test_a_long_dim_takes_one_run_for_each_rank():
    assert [run.size for run in Ownership.balanced(3 * 10**12, RANKS).runs] == [10**12] * RANKS
