"""A mixture gives the formula's loss, gradients and step in every layout."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.parallel import ParallelContext, full_parameter, gathered_parameters
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.moe.written_out import Net, batch, written_out_loss

SETTINGS = {"params_dtype": torch.float64, "init_method_std": 0.5}
EXACT = {"rtol": 1e-10, "atol": 1e-10}
MAX_NORM = 0.5


def build(parallel, wrapper=None, **options):
    set_random_seed(0)
    if wrapper == "meta":
        with torch.device("meta"):
            net = Net(**options)
        return parallel.materialize(parallel.fully_shard(net))
    net = Net(parallel=parallel, **options)
    return {"ddp": parallel.ddp, "fsdp": parallel.fully_shard}.get(wrapper, lambda x: x)(net)


def weights_on_one_device(**options):
    net = build(ParallelContext.single_device(**SETTINGS), **options)
    return dict(net.named_parameters())


def compare_steps(parallel, wrapper, options, length=None):
    expected, net = weights_on_one_device(**options), build(parallel, wrapper, **options)
    assert_close(full_state_dict(net), expected, rtol=0, atol=0)
    optimizers = [
        torch.optim.SGD(parameters, lr=0.3, momentum=0.9, foreach=True)
        for parameters in (expected.values(), net.parameters())
    ]
    for step in range(2):
        batches = [batch(replica, step, length) for replica in range(parallel.dp_size)]
        true_loss = written_out_loss(expected, batches, options.get("top_k", 3))
        true_loss.backward()
        loss = net(*batches[parallel.dp_rank])
        overlapped = wrapper == "overlap"
        with parallel.reducing_gradients(net) if overlapped else contextlib.nullcontext():
            loss.backward()
        parallel.reduce_gradients(net)
        dist.all_reduce(total := loss.detach().clone())
        assert_close(total / dist.get_world_size(), true_loss, **EXACT)
        assert_close(full_gradients(net), {k: x.grad for k, x in expected.items()}, **EXACT)
        true_norm = torch.nn.utils.clip_grad_norm_(expected.values(), MAX_NORM)
        assert true_norm > MAX_NORM
        assert_close(parallel.clip_grad_norm_(net, MAX_NORM), true_norm, **EXACT)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(full_state_dict(net), expected, **EXACT)
    assert_replicas_equal(net)


QUICK = [
    ({}, None, {}),
    ({"tp": 2, "cp": 2, "ep": 4}, None, {"recomputes": True}),
    ({"tp": 2, "dp": 2, "ep": 4, "sequence_parallel": False}, "ddp", {}),
    ({"dp": 2, "cp": 2, "ep": 2}, "fsdp", {"recomputes": True}),
    ({"tp": 2, "dp": 2, "ep": 2}, "overlap", {}),
    ({"dp": 2, "cp": 2, "ep": 4}, "meta", {"num_experts": 3, "top_k": 1}),
]
LAYOUTS = [
    {"tp": 2, "cp": 2},
    {"tp": 2, "dp": 2, "sequence_parallel": False},
    {"dp": 3, "ep": 3},
    {"tp": 4, "ep": 2},
    {"tp": 2, "cp": 3, "ep": 3},
    {"tp": 2, "cp": 2, "dp": 2, "ep": 2},
    {"tp": 2, "cp": 2, "dp": 2, "ep": 8, "sequence_parallel": False},
]
WRAPPERS = [None, "ddp", "fsdp", "overlap", "meta"]
SWEEP = [
    pytest.param(layout, wrapper, options, marks=pytest.mark.slow)
    for layout, wrapper in itertools.product(LAYOUTS, WRAPPERS)
    for options in ({}, {"num_experts": 2, "top_k": 2, "recomputes": True})
]


@pytest.mark.parametrize(("layout", "wrapper", "options"), QUICK + SWEEP, ids=str)
def test_two_clipped_steps_are_those_of_the_formula(layout, wrapper, options):
    run_ranks(compare_steps, wrapper, options, timeout=60, **layout, **SETTINGS)


def test_most_ranks_and_experts_may_get_nothing():
    options = {"num_experts": 16, "top_k": 1}
    run_ranks(compare_steps, "fsdp", options, 1, cp=4, ep=2, **SETTINGS)


def test_a_replica_whose_tokens_need_no_gradient_still_sends_the_others_theirs():
    def program(parallel):
        net, expected = build(parallel).requires_grad_(False), weights_on_one_device()
        batches = [batch(replica) for replica in range(2)]
        x = batches[0][0].requires_grad_()
        (true_gradient,) = torch.autograd.grad(written_out_loss(expected, batches, 3), x)
        net(*batches[parallel.dp_rank]).backward()
        if parallel.dp_rank == 0:
            assert_close(x.grad / 2, true_gradient, **EXACT)

    run_ranks(program, dp=2, ep=2, **SETTINGS)


def train(parallel, wrapper, steps, load=None, save=None):
    net = build(parallel, wrapper)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.05)
    if load is not None:
        checkpoint.load(load, net, optimizer)
    for step in steps:
        net(*batch(parallel.dp_rank, step)).backward()
        parallel.clip_grad_norm_(net, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    if save is not None:
        checkpoint.save(save, net, optimizer)
    return full_state_dict(net)


@pytest.mark.parametrize(
    ("before", "after"), [(None, "fsdp"), pytest.param("fsdp", "ddp", marks=pytest.mark.slow)]
)
def test_a_run_saved_at_ep_4_resumes_at_ep_2(tmp_path, before, after):
    layout = {"dp": 2, "cp": 2, **SETTINGS}
    unbroken = run_ranks(train, None, range(4), dp=2, **SETTINGS)[0]
    halfway = run_ranks(train, before, range(2), None, tmp_path, ep=4, **layout)[0]
    resumed = run_ranks(train, after, range(2, 4), tmp_path, ep=2, **layout)[0]
    assert_close(resumed, unbroken, rtol=1e-9, atol=1e-9)
    assert not any(torch.allclose(halfway[key], x) for key, x in unbroken.items())


@pytest.mark.parametrize("wrapper", [None, "fsdp"])
def test_the_full_experts_can_be_read_written_and_penalised(wrapper):
    name = "layers.1.experts.down_proj"

    def program(parallel):
        net = build(parallel, wrapper)
        values = torch.randn(7, 6, 5, dtype=torch.float64)
        with gathered_parameters(net), torch.no_grad():
            net.get_parameter(name).copy_(values)
        full = full_parameter(net, name)
        assert_close(full, values, rtol=0, atol=0)
        full.square().sum().backward()
        parallel.reduce_gradients(net)
        assert_close(full_gradients(net), {name: 2 * values}, **EXACT)

    run_ranks(program, dp=2, cp=2, ep=2, **SETTINGS)
