"""Any layout gives one device's outputs and gradients, to 1e-10 in float64 on the CPU."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import HYBRID, MASKS, RING, Case, assert_matches, compare, run_layer

pytestmark = pytest.mark.filterwarnings("ignore::mindspeed_mm.backends.FallbackWarning")


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    kv_heads, length = draw(st.integers(1, 5)), draw(st.integers(1, 23))
    key, documents = one_of(None, None, "all", "tp", "whole"), None
    if key is None and one_of(False, False, True):
        documents = (0, *sorted(draw(st.lists(st.integers(0, length), max_size=3))), length)
    return Case(
        length=length,
        batch=one_of(2, 1, 3),
        heads=kv_heads * one_of(1, 2, 3),
        kv_heads=kv_heads,
        head_dim=4,
        key=key,
        key_length=draw(st.integers(1, 13)),
        mask=one_of(None, *MASKS),
        causal=one_of(False, True),
        window=one_of(None, None, 1, 4),
        documents=documents,
        fused=one_of(False, True),
        norm=one_of(None, "layernorm", "rmsnorm", "across"),
        rope=one_of(False, True),
        layout=one_of("sbh", "bsh"),
        cut=one_of("gathered", "given", "own"),
        call=one_of("forward", "forward", "stages", "checkpoint", "recompute"),
    )


schedules = st.builds(
    Schedule,
    overlap=st.sampled_from([True, None]),
    head_groups=st.sampled_from([None, 2]),
    recompute_head_groups=st.sampled_from([False, False, True]),
    keep_gathered_input=st.sampled_from([True, True, False]),
)

LAYOUTS = {
    "one": {},
    "tp2": {"tp": 2},
    "tp3": {"tp": 3},
    "ulysses3": {"cp": 3},
    "tp2-ulysses2": {"tp": 2, "cp": 2},
    "ring3": {"cp": 3, **RING},
    "tp2-ring2": {"tp": 2, "cp": 2, **RING},
    "hybrid2x2": {"cp": 4, **HYBRID},
}


def compare_each(parallel, several):
    for case in several:
        try:
            compare(parallel, case)
        except Exception as error:
            raise AssertionError(case) from error


@pytest.mark.device
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@settings(max_examples=10, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(cases(), min_size=3, max_size=3), schedules, st.sampled_from([True, True, False]))
def test_any_case_matches(layout, several, schedule, sequence_parallel):
    options = {"schedule": schedule, "sequence_parallel": sequence_parallel}
    run_ranks(compare_each, several, **layout, **options)


@st.composite
def cases_with_blocks_gates_and_sinks(draw):
    case, flags = draw(cases()), st.booleans()
    mask = draw(st.sampled_from(["blocks", "blocks", case.mask]))
    rotary_dim = draw(st.sampled_from([2, None]))
    return replace(case, mask=mask, gate=draw(flags), sinks=draw(flags), rotary_dim=rotary_dim)


@pytest.mark.device
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("examples", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_block_masks_gates_and_sinks_match(layout, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(
        st.lists(cases_with_blocks_gates_and_sinks(), min_size=3, max_size=3),
        schedules,
        st.sampled_from([True, True, False]),
    )
    def match(several, schedule, sequence_parallel):
        options = {"schedule": schedule, "sequence_parallel": sequence_parallel}
        run_ranks(compare_each, several, **layout, **options)

    match()


EVERYTHING = {"mask": "keys", "causal": True, "norm": "rmsnorm", "rope": True}


@pytest.mark.device
@pytest.mark.parametrize("algorithm", [{}, RING, HYBRID], ids=["ulysses", "ring", "hybrid"])
def test_eight_ranks_where_nothing_divides(algorithm):
    several = [
        Case(length=61, heads=18, kv_heads=9, **EVERYTHING),
        Case(length=5, heads=3, call="checkpoint", **EVERYTHING),
    ]
    run_ranks(compare_each, several, tp=2, cp=4, schedule=Schedule(overlap=True), **algorithm)


@pytest.mark.device
@pytest.mark.parametrize(("layout", "groups"), [({"cp": 2}, None), ({"tp": 2, "cp": 2}, 4)])
def test_more_groups_of_heads_than_matmuls(layout, groups):
    several = [
        Case(length=9, heads=26, kv_heads=13, head_dim=4, fused=True, **EVERYTHING),
        Case(length=6, heads=13, head_dim=4, key="all", call="checkpoint"),
        Case(length=6, heads=13, head_dim=4, norm="across"),
    ]
    schedule = Schedule(overlap=True, head_groups=groups)
    run_ranks(compare_each, several, **layout, schedule=schedule)


@pytest.mark.device
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param(Case(length=27), {"cp": 4}, id="length-not-divisible"),
        pytest.param(Case(length=3), {"cp": 4}, id="rank-without-tokens"),
        pytest.param(Case(length=0), {"tp": 2, "cp": 2}, id="no-tokens-at-all"),
        pytest.param(Case(key="all", key_length=0), {"cp": 2}, id="no-keys-at-all"),
        pytest.param(Case(length=6, mask="keys"), {"cp": 2}, id="key-mask"),
        pytest.param(Case(length=4, batch=4, mask="keys"), {"cp": 2}, id="square-key-mask"),
        pytest.param(Case(heads=10, kv_heads=2), {"cp": 4}, id="10-heads-2-kv"),
        pytest.param(Case(heads=3), {"cp": 4}, id="rank-without-heads"),
        pytest.param(Case(kv_heads=1), {"cp": 4}, id="multi-query-ulysses"),
        pytest.param(Case(kv_heads=1), {"tp": 2}, id="multi-query-sp"),
        pytest.param(Case(kv_heads=1), {"tp": 2, "sequence_parallel": False}, id="multi-query-tp"),
        pytest.param(Case(heads=6, kv_heads=3), {"tp": 2}, id="shared-kv-head"),
        pytest.param(
            Case(length=3, heads=3, call="checkpoint"), {"tp": 2, "cp": 2}, id="recompute"
        ),
        pytest.param(Case(length=12), {"cp": 3, **RING}, id="ring-direction"),
        pytest.param(Case(length=12, causal=True), {"cp": 3, **RING}, id="causal-ring-direction"),
        pytest.param(Case(length=12, documents=(0, 7, 8, 12)), {"cp": 2, **RING}, id="documents"),
        pytest.param(Case(), {"tp": 2, "dp": 2}, id="data-parallel"),
    ],
)
def test_known_traps(case, layout):
    assert_matches(case, **layout)


def test_whole_keys_need_no_exchange():
    def exchanges(parallel):
        case = Case(key="whole", cut="given")
        layer, data = case.build(), case.draw()
        compare(parallel, case)
        with torch.profiler.profile() as profile:
            x = parallel.split_sequence(data.x, 0)
            layer(x, data.key, partition=parallel.partition(8)).sum().backward()
        names = {event.name for event in profile.events()}
        assert "aten::linear" in names
        assert not [name for name in names if "all_to_all" in name or "c10d" in name]

    run_ranks(exchanges, cp=2, device="cpu")


@pytest.mark.parametrize("algorithm", [{}, RING], ids=["ulysses", "ring"])
def test_large_values_in_padded_slots_do_not_reach_real_tokens(algorithm):
    def check(parallel):
        padding = torch.arange(7) >= torch.tensor([[7], [3]])
        case = Case(length=7, mask=padding)
        layer, data = case.build(), case.draw()
        clean = run_layer(parallel, case, layer, data)
        data.x = data.x.masked_fill(padding.T[..., None], 1e4)
        dirty = run_layer(parallel, case, layer, data)
        torch.testing.assert_close(dirty[~padding.T], clean[~padding.T], rtol=0, atol=1e-10)

    run_ranks(check, cp=2, device="cpu", **algorithm)


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]
)
@pytest.mark.parametrize("algorithm", [{}, RING], ids=["ulysses", "ring"])
def test_narrower_dtypes(dtype, tolerance, algorithm):
    def check(parallel):
        case = Case(length=11, heads=6, kv_heads=3, **EVERYTHING)
        compare(parallel, case, case.build().to(dtype), tolerance)

    run_ranks(check, tp=2, cp=2, schedule=Schedule(overlap=True), **algorithm)
