"""What is computed from `full_parameter` gets one device's gradient."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding
from mindspeed_mm.parallel import ParallelContext, full_parameter
from mindspeed_mm.testing import run_ranks
from tests.own_loop.sharded_net import SETTINGS, Net, batch, no_warnings, twins

LAYOUTS = [
    pytest.param("plain", {"tp": 2}, id="tp"),
    pytest.param("ddp", {"dp": 2}, id="ddp"),
    pytest.param("fully_shard", {"dp": 2}, id="fsdp"),
    pytest.param("plain", {"tp": 2, "dp": 2}, id="tp-dp", marks=pytest.mark.slow),
    pytest.param("ddp", {"tp": 2, "dp": 2}, id="tp-ddp", marks=pytest.mark.slow),
    pytest.param("fully_shard", {"tp": 2, "dp": 2}, id="tp-fsdp", marks=pytest.mark.slow),
]
plain_parameter = nn.Module.get_parameter


def penalty(model, whole, scale):
    """L2, and a norm that is no sum over shards."""
    weights = [whole(model, name) for name, _ in model.named_parameters()]
    return scale * sum(weight.square().sum() + (weight + 1).norm() for weight in weights)


def own_head(whole):
    """It reads a weight of FSDP's root, which is gathered, and one of a block, which is not."""
    return lambda net, x: (
        (x @ whole(net, "blocks.0.shared.weight")).tanh() @ whole(net, "head.weight").T
    )


def assert_same_gradients(parallel, model, plain):
    with no_warnings():
        parallel.reduce_gradients(model)
    expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    assert_close(full_gradients(model), expected, rtol=1e-10, atol=1e-12)
    model.zero_grad()
    plain.zero_grad()


def loss_of(model, whole, seed, when):
    ids, upstream = batch(seed)
    early = penalty(model, whole, seed) if when == "before" else 0
    loss = (model(ids) * upstream).sum()
    return loss + (penalty(model, whole, seed) if when == "after" else early)


@pytest.mark.parametrize(("wrapper", "layout"), LAYOUTS)
def test_a_penalty_and_a_head_with_accumulation(wrapper, layout):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        for when in ("after", "before", "inside"):
            if when == "inside":
                getattr(model, "module", model).extra = own_head(full_parameter)
                plain.extra = own_head(plain_parameter)
            for step in (1, 10):
                with model.no_sync() if wrapper == "ddp" and step == 1 else nullcontext():
                    loss_of(model, full_parameter, step + parallel.dp_rank, when).backward()
                for replica in range(parallel.dp_size):
                    loss = loss_of(plain, plain_parameter, step + replica, when)
                    (loss / parallel.dp_size).backward()
            assert_same_gradients(parallel, model, plain)

    run_ranks(check, **layout, **SETTINGS)


@pytest.mark.parametrize(("wrapper", "layout"), LAYOUTS)
def test_a_penalty_with_a_backward_pass_of_its_own(wrapper, layout):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        for with_loss in (False, True):
            if with_loss:
                loss_of(model, None, 0, None).backward()
                loss_of(plain, None, 0, None).backward()
            with torch.no_grad():
                model(batch(0)[0])  # FSDP's root stays gathered
            actual = penalty(model, full_parameter, 1 + parallel.dp_rank)
            with torch.inference_mode():
                assert penalty(model, full_parameter, 1 + parallel.dp_rank) == actual
            assert_close(actual, penalty(plain, plain_parameter, 1 + parallel.dp_rank))
            actual.backward()
            penalty(plain, plain_parameter, (1 + parallel.dp_size) / 2).backward()
            assert_same_gradients(parallel, model, plain)

    run_ranks(check, **layout, **SETTINGS)


@pytest.mark.parametrize("early", [False, True], ids=["taken after", "taken before"])
@pytest.mark.parametrize(("wrapper", "layout"), LAYOUTS[:3])
def test_a_head_that_the_forward_pass_never_uses(wrapper, layout, early):
    def check(parallel):
        model, plain = twins(parallel)
        plain.blocks[0].spare = nn.Embedding(5, 7).double()
        model.blocks[0].spare = VocabParallelEmbedding(5, 7)
        model.load_state_dict(plain.state_dict())
        if wrapper != "plain":
            options = {"find_unused_parameters": False} if wrapper == "ddp" else {}
            model = getattr(parallel, wrapper)(model, **options)

        def loss(net, whole, seed):
            head = whole(net, "blocks.0.spare.weight") if early else None
            states = net(batch(seed)[0])
            return (states @ (head if early else whole(net, "blocks.0.spare.weight")).T).sin().sum()

        loss(model, full_parameter, parallel.dp_rank).backward()
        for replica in range(parallel.dp_size):
            (loss(plain, plain_parameter, replica) / parallel.dp_size).backward()
        assert_same_gradients(parallel, model, plain)

    run_ranks(check, **layout, **SETTINGS)


def test_adapters_and_a_plain_module_that_is_tied_to_a_shard():
    def gradients(context):
        torch.manual_seed(0)
        with context.as_current():
            model = nn.ModuleDict({"first": nn.Module(), "net": Net(context.tp_size).double()})
        model.first.weight = model.net.embed.weight
        add_lora(model, 2, targets=["fused", "down"], freeze=False)
        penalty(model, full_parameter, 1).backward()
        context.reduce_gradients(model)
        return full_gradients(model)

    def check(parallel):
        alone = ParallelContext.single_device(params_dtype=torch.float64)
        assert_close(gradients(parallel), gradients(alone), rtol=1e-10, atol=1e-12)

    run_ranks(check, tp=2, **SETTINGS)


def test_a_block_may_keep_a_penalty_aside_under_mixed_precision():
    def check(parallel):
        model, plain = twins(parallel)
        policy = MixedPrecisionPolicy(torch.float32, cast_forward_inputs=False)
        kept = []
        model.blocks[0].down.register_forward_hook(
            lambda down, *_: kept.append(full_parameter(down, "weight").square().sum())
        )
        parallel.fully_shard(model, mp_policy=policy)
        (model(batch(0)[0]).sum() * 0 + kept[0]).backward()
        parallel.reduce_gradients(model)
        assert kept[0].dtype == torch.float64
        expected = 2 * plain.blocks[0].down.weight.float().double()
        assert_close(full_gradients(model)["blocks.0.down.weight"], expected, rtol=0, atol=0)

    run_ranks(check, dp=2, **SETTINGS)


def test_an_elementwise_penalty_on_the_bare_shards_has_the_right_gradient():
    def check(parallel):
        model, plain = twins(parallel)
        for net in (model, plain):
            sum(parameter.square().sum() for parameter in net.parameters()).backward()
        assert_same_gradients(parallel, model, plain)

    run_ranks(check, tp=2, **SETTINGS)


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    def check(parallel):
        model, plain = twins(parallel)
        names = ["blocks.0.shared.weight", "blocks.0.norm.weight"]

        def norms(net, whole):
            return sum(whole(net, name).norm() for name in names)

        torch.compile(norms, backend="aot_eager", fullgraph=True)(model, full_parameter).backward()
        norms(plain, plain_parameter).backward()
        assert_same_gradients(parallel, model, plain)

    run_ranks(check, tp=2, **SETTINGS)


@pytest.mark.parametrize("name", ["blocks.1.down.weight", "head.bias", "blocks", ""])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ValueError, match=rf"Net has no parameter '{name}'.*embed\.weight"):
        full_parameter(Net(1), name)
