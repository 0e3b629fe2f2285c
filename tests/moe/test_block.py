"""A mixture among the habits of PyTorch's users, what it sends, and what it refuses."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mindspeed_mm.backends import plain_operators
from mindspeed_mm.models.common.moe import (
    MixtureOfExperts,
    load_balancing_loss,
    update_balancing_bias,
)
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.exchanges.traffic import metering
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import randomise
from tests.moe.written_out import DIM, INNER, batch, mixture
from tests.stand_ins import stand_in

SETTINGS = {"params_dtype": torch.float64, "init_method_std": 0.5}


def built(num_experts=7, top_k=3, **options):
    return MixtureOfExperts(DIM, INNER, num_experts, top_k, **options)


def test_a_token_goes_to_each_rank_once_even_without_sequence_parallelism():
    def program(parallel):
        layer, x = MixtureOfExperts(512, 2, 16, 8), torch.randn(64, 1, 512)
        choices = layer.router(x[:, 0]).choices
        own = choices.chunk(2)[parallel.tp_rank]
        visits = int((own // 8 != parallel.ep_rank).any(1).sum())
        with metering() as traffic, torch.no_grad():
            layer(x)
        return traffic.sent_bytes / x[0].nbytes, visits

    sent, visits = map(
        sum, zip(*run_ranks(program, tp=2, ep=2, sequence_parallel=False), strict=True)
    )
    necessary = 2 * visits + 64  # there and back, and the TP ranks' all-gather
    assert necessary <= sent <= 1.03 * necessary


def test_the_experts_start_as_independent_draws():
    weights = MixtureOfExperts(600, 300, 3, 1).experts.gate_up_proj.detach()
    tiles = weights[:, :, :88].unfold(1, 88, 512).flatten(0, 1).flatten(1)  # two of each expert
    assert_close(tiles.corrcoef(), torch.eye(6), rtol=0, atol=0.05)
    assert weights.std().item() == pytest.approx(0.02, rel=0.01)


def test_a_gradient_penalty_and_forward_mode_work_over_ranks():
    def program(parallel):
        torch.manual_seed(0)
        alone = built(parallel=ParallelContext.single_device(**SETTINGS))
        layer, (x, _, direction) = built(), batch(0)
        layer.load_state_dict(alone.state_dict())

        def ours(x):
            return parallel.gather_sequence(layer(parallel.split_sequence(x, 0)), 0)

        def theirs(x):
            return mixture(alone.state_dict(), x.flatten(0, 1), 3)[0].view_as(x)

        def second_derivative(function):
            leaf = x.clone().requires_grad_()
            (first,) = torch.autograd.grad(function(leaf).square().sum(), leaf, create_graph=True)
            return torch.autograd.grad(first.square().sum(), leaf)

        with plain_operators():
            actual = second_derivative(lambda x: ours(parallel.replicated_input(x)))
        assert_close(actual, second_derivative(theirs))
        with torch.autograd.forward_ad.dual_level():
            dual = ours(torch.autograd.forward_ad.make_dual(x, direction))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        assert_close(tangent, torch.autograd.functional.jvp(theirs, x, direction)[1])

    run_ranks(program, cp=2, ep=2, **SETTINGS)


@pytest.mark.parametrize(("device", "variant"), [("npu", {}), ("cuda", {"capability": (9, 0)})])
def test_the_fused_operators_give_the_formula(device, variant):
    torch.manual_seed(0)
    layer = randomise(MixtureOfExperts(16, 8, 5, 2))
    # Picks that no rounding to bfloat16 can change.
    layer.router.weight.data = torch.eye(5, 16)
    x = torch.randn(33, 16).bfloat16().float()
    x[:, :5] = torch.rand(33, 5).argsort(1) / 2
    weights = {k: w.detach().double().requires_grad_() for k, w in layer.named_parameters()}
    expected, upstream = mixture(weights, x.double(), 2)[0], torch.randn(33, 16)
    expected.backward(upstream.double())
    with stand_in(device, **variant) as calls:
        actual = layer.bfloat16()(x.bfloat16().requires_grad_())
        actual.backward(upstream.bfloat16())
    assert sum("grouped" in str(call) for call in calls) == 6
    pairs = [(actual, expected), *((w.grad, weights[k].grad) for k, w in layer.named_parameters())]
    for ours, true in pairs:
        assert (ours - true).norm() < 0.03 * true.norm()


@pytest.mark.filterwarnings("error")
def test_fsdp_pads_no_stack_of_fewer_experts_than_it_has_ranks():
    def program(parallel):
        layer = parallel.fully_shard(built(num_experts=1, top_k=1))
        layer(batch(0)[0]).add_(1).sum().backward()
        return [tuple(weight.grad.to_local().shape) for weight in layer.experts.parameters()]

    assert run_ranks(program, dp=2, **SETTINGS) == [[(1, INNER, DIM), (1, DIM // 2, INNER)]] * 2


class Skippable(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(DIM), built(**options)

    def forward(self, x, skip=False):
        return self.norm(x) if skip else self.mixture(self.norm(x))


def sharded_block(parallel, options, **mixture):
    net = nn.Sequential(Skippable(**mixture))
    return net, parallel.fully_shard(net, [net[0]], **options)[0]


def test_fsdp_does_not_keep_the_experts_that_a_block_has_skipped():
    def program(parallel):
        (net, block), x = sharded_block(parallel, {}), batch(0)[0].float()
        net(x).sum().backward()
        with torch.no_grad():
            before = net(x)
            block(x, skip=True)
            block.mixture.experts.down_proj.mul_(2)
            assert_close(net(x), 2 * before)

    run_ranks(program, dp=4, ep=2, init_method_std=0.5)


@pytest.mark.parametrize("ep", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_the_options_of_fsdp_hold_on_a_rank_without_experts(ep):
    def program(parallel):
        policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
        options = {"mp_policy": policy, "reshard_after_forward": 2}
        net, _ = sharded_block(parallel, options, num_experts=3, top_k=2)
        out = net(batch(parallel.dp_rank)[0].bfloat16())
        out.float().square().sum().backward()
        assert out.dtype == torch.bfloat16 and 0 < parallel.clip_grad_norm_(net, 1) < torch.inf

    run_ranks(program, dp=4, ep=ep, init_method_std=0.5, timeout=60)


def test_autocast_sends_and_returns_narrow_tokens():
    def program(parallel):
        layer, x = MixtureOfExperts(512, 4, 2, 2, shared_inner_dim=3), torch.randn(8, 1, 512)
        with torch.autocast("cpu", torch.bfloat16), metering() as traffic:
            out = layer(x)
        assert out.dtype == torch.bfloat16 and traffic.sent_bytes < 1.05 * x.nbytes
        assert (out - layer(x)).norm() < 0.03 * out.norm()
        out.float().square().sum().backward()
        assert all(weight.grad.dtype == torch.float32 for weight in layer.parameters())

    run_ranks(program, dp=2, ep=2)


@pytest.mark.slow
@pytest.mark.parametrize("ep", [1, 2])
def test_it_compiles(ep):
    def program(parallel):
        layer = built(shared_inner_dim=3)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=ep == 1)
        for step in range(2):
            x, _, upstream = (parallel.split_sequence(each, 0) for each in batch(0, step))
            results = []
            for call in (layer, compiled):
                out = call(x.requires_grad_(), partition=parallel.partition(5))
                results.append((out, torch.autograd.grad(out, [x, *layer.parameters()], upstream)))
            assert_close(*results)

    run_ranks(program, cp=2, ep=ep, **SETTINGS)


def test_mistakes_raise_on_every_rank():
    def program(parallel):
        layer, (x, padding, _) = built(), batch(0)
        with pytest.raises(ValueError, match=r"shape \[5, 2, 4\], but this mixture takes"):
            layer(x[..., :4] if parallel.cp_rank else x)
        with pytest.raises(ValueError, match=r"padding is \[4, 2\] in torch.bool, but"):
            layer(x, padding=padding[: 5 - parallel.cp_rank])
        with pytest.raises(ValueError, match="grad mode differs between ranks"):
            torch.set_grad_enabled(parallel.ep_rank == 0)(layer)(x)
        with pytest.raises(ValueError, match=r"number of the mixture differs.*\[1, 2\]"):
            [layer, built()][parallel.ep_rank](x)
        with pytest.raises(ValueError, match=r"expert-parallel ranks.*Use parallel.ddp"):
            DistributedDataParallel(layer)
        optimizer = torch.optim.Adam(layer.parameters())
        layer(x).sum().backward()
        with pytest.raises(RuntimeError, match="not averaged over the ranks"):
            optimizer.step()
        parallel.reduce_gradients(layer)
        optimizer.step()
        states = [None] * 4
        torch.distributed.all_gather_object(states, (layer.state_dict(), optimizer.state_dict()))
        weights, moments = states[1 - parallel.ep_rank]
        with pytest.raises(RuntimeError, match="only the shard that rank"):
            layer.load_state_dict(weights)
        with pytest.raises(RuntimeError, match="shards of expert-parallel rank"):
            optimizer.load_state_dict(moments)

    run_ranks(program, dp=2, cp=2, ep=2, timeout=60, **SETTINGS)


def dense_layer():
    return TransformerLayer(DIM, 2, INNER)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: built(top_k=8), "top_k=8 is more than the 7 experts"),
        (lambda: built(8, num_groups=4, top_groups=1), "top_k=3 is more than the 2 experts"),
        (lambda: built(num_groups=2), "num_groups=2 must divide num_experts=7"),
        (lambda: built(num_experts=0), "num_experts=0 must be a whole number"),
        (lambda: built(score_function="relu"), "score_function='relu' must be one of"),
        (lambda: built(activation_fn="gelu"), "Experts are gated"),
        (lambda: built(shared_gate=True), "Pass shared_inner_dim too"),
        (lambda: update_balancing_bias(built()), "balancing_bias=True"),
        (lambda: update_balancing_bias(built(balancing_bias=True), -1), "rate=-1 must be"),
        (lambda: load_balancing_loss([torch.ones(3, 7)]), "pass the sum or the stack"),
        (lambda: TransformerLayer(DIM, 2, INNER, moe={}), "Pass mlp_bias=False"),
        (lambda: dense_layer()(torch.ones(2, 1, DIM), return_statistics=True), "has no experts"),
        (lambda: ParallelContext.single_device(expert_model_parallel_size=2), r"one of \[1\]"),
    ],
)
def test_a_mistake_names_its_remedy(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
