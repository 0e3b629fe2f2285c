import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from mindspeed_mm.models import from_config
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.parallel import ParallelContext, Schedule, initialize_model_parallel, recompute
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import run_ranks
from tests.training.helpers import Model, alone, assert_same, build, loss_of, whole, wrap


class Odd(nn.Module):
    """Has two dtypes, a scalar, and a weight that two blocks share."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.blocks[1].weight = self.blocks[0].weight
        self.wide = nn.Parameter(torch.empty(5, dtype=torch.float64))
        self.gain = nn.Parameter(torch.empty(()))
        self.register_buffer("offset", torch.empty(5), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.wide)
        nn.init.ones_(self.gain)
        self.offset.uniform_()

    def forward(self, x):
        for block in self.blocks:
            x = block(x) + self.offset
        return x * self.gain * self.wide


def seeded(make):
    set_random_seed(0)
    return make()


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_fsdp_takes_mixed_dtypes_scalars_and_ties(kind):
    def check(parallel):
        models = []
        for context in (parallel, alone(parallel)):
            models.append(context.fully_shard(seeded(Odd)))
            optimizer = torch.optim.AdamW(models[-1].parameters(), **{kind: True})
            for step in range(2):
                loss_of(context, models[-1], step).backward()
                with torch.no_grad():
                    loss_of(context, models[-1])
                context.clip_grad_norm_(models[-1], 0.1)
                optimizer.step()
        assert [isinstance(block, FSDPModule) for block in models[0].blocks] == [False, False, True]
        assert_same(*models, tolerance=1e-5)

    run_ranks(check, dp=2)


def test_fsdp_keeps_a_share_of_each_shard_and_passes_options_on():
    def check(parallel):
        model = build(parallel)
        before = model.blocks[0].attn.proj_q.weight.numel()
        with pytest.warns(UserWarning, match="timesteps and rotary.*cast_forward_inputs=False"):
            parallel.fully_shard(
                model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            )
        assert model.blocks[0].attn.proj_q.weight.to_local().numel() == before // 2
        assert model(torch.ones(4, 2, 5)).dtype == torch.bfloat16
        with pytest.raises(ValueError, match="Leave out mesh="):
            parallel.fully_shard(Odd(), mesh=parallel.mesh)
        with pytest.raises(ValueError, match="a Linear that is not part of the model"):
            parallel.fully_shard(Odd(), [nn.Linear(1, 1)])
        with pytest.raises(ValueError, match="Use ddp or fully_shard alone"):
            parallel.ddp(model)
        with pytest.raises(ValueError, match="Use ddp or fully_shard alone"):
            parallel.fully_shard(parallel.ddp(Odd()))

    run_ranks(check, tp=2, cp=2)


def test_fsdp_accumulates_in_float32_a_parameter_that_one_rank_used_once():
    class Rare(nn.Linear):
        def forward(self, x, biased):
            return nn.functional.linear(x, self.weight, self.bias if biased else None).sum()

    def check(parallel):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        model = parallel.fully_shard(Rare(3, 2), mp_policy=policy)
        for last in (False, True):
            model.set_requires_gradient_sync(last)
            model(torch.ones(3, dtype=torch.bfloat16), parallel.dp_rank and not last).backward()
        parallel.reduce_gradients(model)
        return {name: grad.unique().tolist() for name, grad in whole(model, True).items()}

    assert run_ranks(check, dp=2) == [{"weight": [2.0], "bias": [0.5]}] * 2


def test_fsdp_in_a_context_that_follows_a_destroyed_one():
    def check():
        gradients = []
        for _ in range(2):
            parallel = initialize_model_parallel(device="cpu")
            model = parallel.fully_shard(seeded(Odd))
            loss_of(parallel, model).backward()
            gradients.append((2 * model.blocks[2].weight.grad).full_tensor())
            parallel.destroy()
        assert torch.equal(*gradients)

    run_ranks(check, world_size=2)


def test_ddp_leaves_each_ranks_buffers_alone():
    def check(parallel):
        model = seeded(Odd)
        model.offset.fill_(parallel.cp_rank)
        parallel.ddp(model)(torch.ones(5))
        assert (model.offset == parallel.cp_rank).all()

    run_ranks(check, cp=2)


def test_the_same_script_runs_without_a_process_group():
    parallel = ParallelContext.single_device()
    model = parallel.ddp(build(parallel))
    with model.no_sync(), parallel.reducing_gradients(model):
        loss_of(parallel, model).backward()
    assert model.module.first.weight.grad is not None
    with pytest.raises(ValueError, match="Start under torchrun"):
        parallel.fully_shard(Odd(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))


@pytest.mark.parametrize("wrapper", ["plain", "fully_shard"])
def test_a_meta_build_gets_the_weights_of_an_ordinary_one(wrapper):
    def check(parallel):
        for make in (Model, Odd):
            with alone(parallel).as_current():
                reference = seeded(make)
            with torch.device("meta"):
                model = wrap(parallel, seeded(make), wrapper)
            assert_same(parallel.materialize(model), reference, tolerance=0)
            for context, each in ((parallel, model), (alone(parallel), reference)):
                loss_of(context, each).backward()
                context.reduce_gradients(each)
            assert_same(model, reference, gradients=True, tolerance=1e-4)

    run_ranks(check, tp=2, dp=2)


@pytest.mark.parametrize("wrapper", ["plain", "fully_shard"])
def test_our_layers_also_reset_by_hand(wrapper):
    def make():
        overlapping = [[(0, 600), (300, 700)], [(0, 1), (1, 3)]]
        return nn.Sequential(
            ColumnParallelLinear(5, 703, parts=overlapping), RowParallelLinear(703, 515)
        )

    def check(parallel):
        with torch.device("meta"):
            model = wrap(parallel, seeded(make), wrapper)
        for layer in model.to_empty(device="cpu"):
            layer.reset_parameters()
        actual, expected = whole(model), whole(seeded(make))
        assert all(torch.equal(actual[name], expected[name]) for name in expected)

    run_ranks(check, tp=2, dp=2)


def test_materialize_keeps_buffers_that_have_values():
    model = nn.Sequential(nn.Linear(1, 1, device="meta"))
    model.register_buffer("table", torch.arange(9.0))
    assert ParallelContext.single_device().materialize(model).table.tolist() == list(range(9))


def test_a_language_model_trains_under_fsdp_from_the_meta_device():
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 19,
        "hidden_size": 12,
        "intermediate_size": 7,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    }

    def check(parallel):
        model = seeded(lambda: from_config(config, torch.float64, device="meta"))
        parallel.materialize(parallel.fully_shard(model))
        reference = seeded(lambda: from_config(config, torch.float64, parallel=alone(parallel)))
        ids = torch.arange(18).view(2, 9)
        for each in (model, reference):
            each(input_ids=ids, labels=ids).loss.backward()
            each.parallel.clip_grad_norm_(each, 0.1)
        assert_same(model, reference, gradients=True)

    run_ranks(check, tp=2, cp=2, schedule=Schedule(overlap=True), params_dtype=torch.float64)


def test_materialize_refuses_to_leave_or_lose_values():
    parallel = ParallelContext.single_device()
    with pytest.raises(ValueError, match="weight is on cpu"):
        parallel.materialize(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="Give ParameterList a method reset_parameters"):
        parallel.materialize(nn.ParameterList([torch.empty(1, device="meta")]))


def test_a_meta_build_under_fsdp_with_adapters_and_a_parent_that_redraws_its_children():
    class Redrawn(Model):
        def __init__(self):
            super().__init__(depth=1)
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.xavier_uniform_(self.first.weight)
            nn.init.trunc_normal_(self.first.bias, std=0.02)
            self.last.weight.data.normal_()
            nn.init.zeros_(self.last.bias)

    def make():
        model = Redrawn()
        add_lora(model, rank=2)
        return model

    def check(parallel):
        with torch.device("meta"):
            model = seeded(make)
        parallel.materialize(parallel.fully_shard(model))
        with alone(parallel).as_current():
            assert_same(model, seeded(make), tolerance=0)

    run_ranks(check, dp=2)


def test_fsdp_recomputes_a_frozen_block_on_one_transposed_sample():
    def program(parallel):
        block = nn.Linear(4, 3, bias=False).requires_grad_(False)
        net = parallel.fully_shard(nn.Sequential(block), [block])
        net.forward = lambda x: recompute(block, x)
        x = torch.randn(1, 7, 4, requires_grad=True)
        net(x.transpose(0, 1)).sum().backward()
        torch.testing.assert_close(x.grad, block.weight.full_tensor().sum(0).expand_as(x))

    run_ranks(program, dp=2)
