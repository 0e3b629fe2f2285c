"""A block under TP x Ulysses compiles whole, into one graph for all lengths."""

import pytest
import torch
import torch._dynamo
import torch._functorch.aot_autograd
from torch.testing import assert_close

from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.testing import run_ranks


@torch._dynamo.config.patch(error_on_recompile=True)
def check_lengths(parallel, backend):
    torch._dynamo.reset()
    rope = RotaryEmbedding(4)
    options = {"num_key_value_heads": 3, "qk_norm": True, "causal": True, "rope": rope}
    block = TransformerLayer(24, 6, 10, norm_type="rmsnorm", activation_fn="swiglu", **options)
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for length in (28, 8, 9, 10, 11, 24, 61):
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


def test_one_graph_serves_all_lengths():
    run_ranks(check_lengths, "aot_eager", tp=2, cp=2, timeout=400)


@pytest.mark.slow
def test_inductor_agrees():
    run_ranks(check_lengths, "inductor", tp=2, cp=2, timeout=900)
