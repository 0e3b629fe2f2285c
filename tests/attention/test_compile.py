"""A block under TP x Ulysses compiles whole, into one graph for all lengths."""

import copy

import pytest
import torch
import torch._dynamo
import torch._functorch.aot_autograd
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models.common.diffusion import DiTBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.testing import run_ranks
from tests.attention.logs import native_collectives

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")


@torch._dynamo.config.patch(error_on_recompile=True)
def check_lengths(parallel, backend, lengths=(28, 8, 9, 10, 11, 24, 61)):
    torch._dynamo.reset()
    rope = RotaryEmbedding(4)
    options = {"num_key_value_heads": 3, "qk_norm": True, "causal": True, "rope": rope}
    block = TransformerLayer(24, 6, 10, norm_type="rmsnorm", activation_fn="swiglu", **options)
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for length in lengths:
        x = parallel.split_sequence(torch.randn(length, 5, 24), 0).clone().requires_grad_()
        table = parallel.split_sequence(rope.table(torch.arange(length)), 0, "cp").clone()
        padding, upstream = torch.rand(5, length) < 0.3, torch.randn(length, 5, 24)
        results = []
        for run in (block, compiled):
            out = run(x, padding, table, partition=parallel.partition(length))
            leaves = [x, *block.parameters()]
            results.append(
                (out, torch.autograd.grad(out, leaves, parallel.split_sequence(upstream, 0)))
            )
        assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_one_graph_serves_all_lengths():
    run_ranks(check_lengths, "aot_eager", tp=2, cp=2, timeout=400)


@pytest.mark.slow
def test_inductor_agrees():
    run_ranks(check_lengths, "inductor", tp=2, cp=2, timeout=900)


def test_even_lengths_compile_to_the_native_collectives():
    def check(parallel):
        with native_collectives(), torch.profiler.profile() as profile:
            check_lengths(parallel, "aot_eager", (28, 8))
        names = {event.name for event in profile.events()}
        assert "_c10d_functional::reduce_scatter_tensor" in names
        assert not [name for name in names if "all_to_all" in name]

    run_ranks(check, tp=2, timeout=400)


def decoder_layer(rope):
    block = TransformerLayer(24, 6, 10, num_key_value_heads=3, causal=True, rope=rope)
    return block, (None,)


def wan_block(rope):
    block = DiTBlock(24, 6, 10, qk_norm="rmsnorm", qk_norm_across_heads=True, rope=rope)
    return block, (torch.randn(7, 5, 24), torch.randn(5, 6, 24))


def check_under_fsdp(parallel, build):
    torch._dynamo.reset()
    rope = RotaryEmbedding(4)
    eager, others = build(rope)
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, dynamic=True)
    parallel.fully_shard(compiled)
    for length in (28, 9, 61):
        x, upstream = parallel.split_sequence(torch.randn(2, length, 5, 24), 1)
        table = parallel.split_sequence(rope.table(torch.arange(length)), 0, "cp").clone()
        results = []
        for block in (eager, compiled):
            block.zero_grad()
            leaf = x.clone().requires_grad_()
            out = block(leaf, *others, table, partition=parallel.partition(length))
            out.backward(upstream)
            parallel.reduce_gradients(block)
            results.append((out, leaf.grad, list(full_gradients(block).values())))
        assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "layout"),
    [(decoder_layer, {"cp": 2}), (wan_block, {"cp": 2})],
    ids=["decoder", "wan"],
)
def test_a_block_under_inductor_and_fsdp_matches_eager_at_changing_lengths(build, layout):
    run_ranks(check_under_fsdp, build, **layout, timeout=900)
