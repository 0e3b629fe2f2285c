"""The layer on real ranks."""

import copy

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.testing import assert_matches_one_device, run_ranks
from tests.attention.cases import HYBRID, RING
from tests.attention.logs import events
from tests.delta_net.cases import DIM, Case, check
from tests.devices import EXACT, FINEST

OVERLAP = Schedule(overlap=True)
LEAN = Schedule(recompute_head_groups=True, keep_gathered_input=False)
LAYOUTS = {
    "tp2": {"tp": 2},
    "tp4, replicated tokens": {"tp": 4, "sequence_parallel": False, "schedule": LEAN},
    "cp4": {"cp": 4},
    "cp2, ring": {"cp": 2, **RING, "schedule": OVERLAP},
    "cp4, hybrid": {"cp": 4, **HYBRID, "schedule": Schedule(recompute_head_groups=True)},
    "tp2 x cp2, overlap": {"tp": 2, "cp": 2, "schedule": OVERLAP},
    "tp2 x cp2, lean": {"tp": 2, "cp": 2, "schedule": LEAN},
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
CASES = [
    Case(padded=True, documents=(0, 1, 19, 19, 36, 70), cut="given"),
    Case(length=3, key_heads=1, ratio=1, layout="bsh"),  # ranks without heads or tokens
    Case(length=9, key_heads=13, ratio=1, value_width=2, cut="lopsided", recomputed=True),
]


def check_all(parallel, cases):
    for case in cases:
        check(parallel, case)


@layouts
def test_it_is_the_recurrence(layout):
    run_ranks(check_all, CASES, **layout, timeout=60)


@pytest.mark.slow
@layouts
def test_seeded_cases(layout):
    first = 12 * list(LAYOUTS.values()).index(layout)
    run_ranks(check_all, [Case.of_seed(first + i) for i in range(12)], **layout, timeout=120)


@pytest.mark.parametrize("schedule", [OVERLAP, LEAN], ids=["overlap", "lean"])
def test_hooks_may_differ_between_ranks(schedule):
    def hook_on_one_rank(layer):
        if torch.distributed.get_rank() == 1:
            for module in (layer.in_proj_a, layer.norm, layer.out_proj):
                module.register_forward_hook(lambda *_: None)

    case = Case(length=9, key_heads=7)
    run_ranks(check, case, hook_on_one_rank, tp=2, cp=2, schedule=schedule, timeout=60)


def test_the_heads_travel_in_groups_and_the_hosts_stay_silent():
    def collectives(parallel):
        layer, x = GatedDeltaNet(DIM, 4, 8, 4, 5), torch.randn(5, 2, DIM)
        layer(x, partition=parallel.partition(10))
        with events() as log:
            layer(x, partition=parallel.partition(10))
        return [event[0] for event in log]

    for log in run_ranks(collectives, cp=2, schedule=OVERLAP, timeout=60):
        assert log == ["start"] * 6 + (["wait"] * 3 + ["start"]) * 2 + ["wait"] * 2


@pytest.mark.device
@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "lora"])
def test_it_matches_one_device(adapted):
    def build():
        layer = GatedDeltaNet(DIM, 3, 6, 4, 5)
        if adapted:
            assert len(add_lora(layer, 2)) == 5
        return layer

    def compare(parallel):
        x = torch.randn(70, 2, DIM, dtype=FINEST)
        assert_matches_one_device(build, x, sequence_dims=0, **EXACT)

    run_ranks(compare, tp=2, cp=2, schedule=OVERLAP, timeout=60)


def test_a_seed_gives_the_same_weights_however_they_are_stored():
    def compare(parallel):
        torch.manual_seed(3)
        alone = GatedDeltaNet(DIM, 3, 6, 4, 5, parallel=ParallelContext.single_device())
        torch.manual_seed(3)
        eager = GatedDeltaNet(DIM, 3, 6, 4, 5)
        with torch.device("meta"):
            late = GatedDeltaNet(DIM, 3, 6, 4, 5)
        parallel.fully_shard(late)
        torch.manual_seed(3)
        parallel.materialize(late)
        x = parallel.split_sequence(torch.randn(9, 2, DIM), 0)
        for layer in (eager, late):
            assert_close(dict(full_state_dict(layer)), dict(alone.state_dict()), rtol=0, atol=0)
            layer(x).square().sum().backward()
            parallel.reduce_gradients(layer)
        assert_close(full_gradients(late), full_gradients(eager))
        assert alone.A_log.unique().numel() == 6 and alone.A_log.exp().max() < 16

    run_ranks(compare, tp=2, cp=2, timeout=60)


def test_a_call_that_is_wrong_on_one_rank_raises_on_all():
    def call_wrongly(parallel):
        layer, x = GatedDeltaNet(DIM, 3, 6, 4, 5), torch.randn(4, 2, DIM)
        padding = torch.zeros(2, 8, dtype=torch.bool)
        right = {"x": x, "mask": padding}
        for wrong, message in [
            ({"x": x[..., 1:]}, "dim=7"),
            ({"mask": padding.float()}, "no scores to mask"),
            ({"mask": padding[:, :4]}, "mask"),
            ({"cu_seqlens": [0, 3, 8]}, "cu_seqlens"),
            ({"cache": object()}, "A cache takes no mask"),
        ]:
            with pytest.raises(Exception, match=message):
                layer(**right | (wrong if parallel.cp_rank else {}))
        layer(**right)

    run_ranks(call_wrongly, cp=2, timeout=60)


def check_compiled(parallel, backend, lengths):
    torch._dynamo.reset()
    layer = Case().build().float()
    compiled = torch.compile(copy.deepcopy(layer), backend=backend, fullgraph=True, dynamic=True)
    for length in lengths:
        x, upstream = parallel.split_sequence(torch.randn(2, length, 3, DIM), 1)
        options = {"mask": torch.rand(3, length) < 0.2, "partition": parallel.partition(length)}
        results = []
        for each in (layer, compiled):
            leaf = x.clone().requires_grad_()
            with torch._dynamo.config.patch(error_on_recompile=True):
                out = each(leaf, **options)
            results.append((out, torch.autograd.grad(out, [leaf, *each.parameters()], upstream)))
        for eager, traced in zip(*map(torch.utils._pytree.tree_leaves, results), strict=True):
            assert (traced - eager).norm() <= 1e-4 * eager.norm()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")
def test_one_graph_serves_all_lengths():
    run_ranks(check_compiled, "aot_eager", (150, 65, 128, 331), cp=2, timeout=200)
