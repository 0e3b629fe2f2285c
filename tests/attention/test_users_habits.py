"""Things that programs do around the layers, and that the route must put up with."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mindspeed_mm.models.common.attention import JointAttention, ParallelAttention
from mindspeed_mm.models.common.diffusion import SingleStreamBlock
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.parallel import ParallelContext, Partition, Schedule, recompute
from mindspeed_mm.testing import run_ranks
from tests.attention.logs import events

OVERLAP = {"schedule": Schedule(overlap=True), "params_dtype": torch.float64, "device": "cpu"}
REGATHER = OVERLAP | {"schedule": Schedule(overlap=True, keep_gathered_input=False)}


def tokens(length=4):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(length, 2, 8, dtype=torch.float64, generator=generator)


def gradients(module, function, x):
    out = function(x.requires_grad_())
    return torch.autograd.grad(out, [x, *module.parameters()], x.detach().cos())


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}])
def test_a_selective_checkpoint_that_keeps_the_matmuls(layout):
    def check(parallel):
        block, condition = SingleStreamBlock(8, 4, 6), torch.randn(2, 8).double()
        kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        contexts = partial(create_selective_checkpoint_contexts, kept)
        plain = partial(block, condition=condition, partition=parallel.partition(8))
        selective = partial(checkpoint, plain, use_reentrant=False, context_fn=contexts)
        assert_close(gradients(block, selective, tokens()), gradients(block, plain, tokens()))

    run_ranks(check, **layout, **OVERLAP)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")
def test_a_graph_break_inside_attention_and_a_compiled_forward_while_reducing():
    def check(parallel):
        layer, cut = ParallelAttention(8, None, 4, 8), parallel.partition(8)
        expected = layer(tokens(), partition=cut)
        whole = torch.compile(layer, backend="eager", fullgraph=True)
        with parallel.reducing_gradients(layer):
            whole(tokens(), partition=cut).sum().backward()
        torch.compiler.reset()
        layer.proj_k.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        assert_close(
            torch.compile(layer, backend="eager", dynamic=True)(tokens(), partition=cut), expected
        )

    run_ranks(check, cp=2, **OVERLAP)


def test_recomputation_awaits_gathers_of_tokens_that_need_no_gradient():
    def check(parallel):
        layer = ParallelAttention(8, None, 4, 8, whole_key=True)
        add_lora(layer, targets="proj_k")
        with events() as log:
            layer(tokens(), torch.randn(3, 2, 8).double()).sum().backward()
        starts, waits = ([e[1] for e in log if e[0] == kind] for kind in ("start", "wait"))
        assert starts and starts == sorted(waits)

    run_ranks(check, tp=2, **REGATHER)


@pytest.mark.parametrize(
    "build", [partial(FeedForward, 8, tile_tokens=4), partial(ColumnParallelLinear, 8, 6)]
)
def test_a_hook_on_one_rank_after_an_inner_checkpoint(build):
    def log_of(parallel):
        module, norms = build(), []
        if dist.get_rank() == 0:
            module.register_forward_hook(lambda _, __, out: norms.append(out.norm()))
        with events() as log:
            out = recompute(module, tokens().requires_grad_(), partition=parallel.partition(8))
            out.sum().backward()
        return log

    first, second = run_ranks(log_of, tp=2, timeout=30, **REGATHER)
    assert first == second


def test_a_stage_that_is_patched_on_the_class_takes_effect():
    layer, x = ParallelAttention(8, None, 4, 8), torch.randn(5, 2, 8)
    stock, expected = ParallelAttention.function_after_core_attention, 2 * layer(x)
    with mock.patch.object(ParallelAttention, stock.__name__, lambda *args: 2 * stock(*args)):
        assert_close(layer(x), expected)


def test_an_overridden_last_stage_of_joint_attention_keeps_the_callers_partition():
    def check(parallel):
        joint, cut = JointAttention(8, 4), Partition((2, 5))
        x = tokens(cut.sizes[parallel.tp_rank])
        expected = joint(x, x, partition=cut, text_partition=cut)
        stock = joint.image.function_after_core_attention
        joint.image.function_after_core_attention = lambda out, layout: stock(out, layout)
        assert_close(joint(x, x, partition=cut, text_partition=cut), expected)

    run_ranks(check, tp=2, **OVERLAP)


def test_a_hook_that_clamps_a_shared_heads_weight_in_place():
    def clamp(module, _):
        with torch.no_grad():
            module.weight.clamp_(-0.01, 0.01)

    def check(parallel):
        layer = ParallelAttention(8, None, 4, 8, num_key_value_heads=1)
        with layer.proj_k.register_forward_pre_hook(clamp):
            hooked = gradients(layer, layer, tokens())
        assert_close(hooked, gradients(layer, layer, tokens()))

    run_ranks(check, tp=2, **OVERLAP)


def test_a_subclass_may_use_the_names_of_options_that_it_does_not_pass():
    layer = ParallelAttention(8, None, 4, 8, parallel=ParallelContext.single_device())
    expected = layer(x := torch.randn(4, 2, 8))
    layer.register_parameter("sinks", torch.nn.Parameter(torch.zeros(4)))
    layer.output_gate, layer.rotary_dim = torch.nn.Linear(8, 8), 1
    assert_close(layer(x), expected)
