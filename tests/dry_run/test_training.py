"""What a training step takes beside the model: memory for norms, and HCCL's communicators."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mindspeed_mm.models import from_config
from mindspeed_mm.parallel import initialize_model_parallel, shard_parameter
from mindspeed_mm.parallel.gradients.overflow import spread_overflow
from mindspeed_mm.parallel.parameters.weights import weights_of
from mindspeed_mm.planning import Layout
from mindspeed_mm.planning.layout import count_communicators
from tests.dry_run import counting, run_dry
from tests.planning.workloads import CASES

LIMIT = 256 * 2**20
SHAPES = {
    "many": [(4096, 4096)] * 40,
    "one_huge": [(152_064, 8192)],
    "one_row": [(2, 2**29)],
}


def with_gradients(shapes, device, sharded=False):
    model = nn.ParameterList(torch.empty(s, dtype=torch.bfloat16, device=device) for s in shapes)
    for name in list(dict(model.named_parameters())) if sharded else ():
        shard_parameter(model, name)
    for parameter in model:
        parameter.grad = torch.empty_like(parameter)
    return model


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES.keys())
def test_clipping_takes_bounded_memory_and_never_waits(shapes, order):
    def clip(parallel):
        model = with_gradients(shapes, parallel.device)
        with counting() as counts:
            parallel.clip_grad_norm_(model, 1.0, order)
        return counts

    [counts] = run_dry(clip)
    assert 0 < counts.peak_memory <= LIMIT
    assert counts.device_waits == []


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES.keys())
def test_clipping_that_reduces_first_takes_bounded_memory(shapes):
    def clip(parallel):
        model = with_gradients(shapes, parallel.device)
        with counting() as counts:
            parallel.clip_grad_norm_(model, 1.0)
        return counts.peak_memory

    assert all(0 < peak <= LIMIT for peak in run_dry(clip, dp=2))


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES.keys())
def test_the_overflow_check_takes_bounded_memory(shapes):
    def check(parallel):
        weights = weights_of(with_gradients(shapes, parallel.device, sharded=True))
        with counting() as counts:
            spread_overflow(weights, parallel.groups.stage, parallel.device)
        return counts.peak_memory

    assert all(0 < peak <= LIMIT for peak in run_dry(check, tp=2))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(tp=2), 1),
        (Layout(cp=2), 1),
        (Layout(cp=2, ring=2, fsdp=True), 2),  # the ring, FSDP
        (Layout(tp=2, cp=2), 3),  # TP, CP, all
        (Layout(tp=2, dp=2, fsdp=True), 3),  # TP, FSDP, all
        (Layout(cp=4, ring=2), 3),  # Ulysses, the ring, all
        (Layout(tp=2, cp=2, dp=2), 4),  # TP, CP, DP x CP, all
    ],
    ids=lambda value: " ".join(value.flags()) if isinstance(value, Layout) else None,
)
def test_a_step_forms_as_many_communicators_as_the_planner_counts(layout, expected):
    def train():
        with counting() as counts:
            parallel = initialize_model_parallel(**layout.settings())
            name = "WanTransformer3DModel"
            model = from_config(CASES[name][0], torch.bfloat16, overrides={"num_layers": 1})
            if layout.fsdp:
                parallel.fully_shard(model)
            shapes = (1, 16, 2, 8, 8), (1,), (1, 8, 24)
            inputs = (torch.ones(s, dtype=torch.bfloat16, device=parallel.device) for s in shapes)
            parallel.token_mean(model(*inputs)[0]).backward()
            parallel.clip_grad_norm_(model, 1.0)
        return len(counts.communicators)

    world_size = layout.tp * layout.cp * layout.dp
    assert run_dry(train, world_size=world_size) == [expected] * world_size
    assert count_communicators(layout) == expected


@pytest.mark.parametrize("own_limit", [None, "900"])
def test_hccls_limits_follow_the_timeout_unless_the_user_set_them(own_limit, capsys):
    def start():
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        if own_limit:
            os.environ["HCCL_EXEC_TIMEOUT"] = own_limit
        initialize_model_parallel(timeout=300)
        return os.environ["HCCL_EXEC_TIMEOUT"], os.environ["HCCL_CONNECT_TIMEOUT"]

    assert run_dry(start, world_size=1, fresh=True) == [(own_limit or "299", "300")]
    assert ("watchdog timeout 300000ms" in capsys.readouterr().err) == bool(own_limit)
