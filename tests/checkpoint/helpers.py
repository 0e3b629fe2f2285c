"""A small model with every awkward kind of tensor, and training steps for it."""

import torch
from torch import nn

from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import preload

preload("mindspeed_mm.checkpoint._dcp", "torch._dynamo", "torch.distributed.fsdp")


class Awkward(nn.Module):
    """At tp=2 a KV head is shared, at tp=3 `few` leaves a rank empty, and little divides evenly."""

    def __init__(self, width=12):
        super().__init__()
        self.parallel = get_parallel_context()
        self.norm = nn.LayerNorm(width)
        self.attention = ParallelAttention(
            width, None, 6, 12, proj_q_bias=True, is_qkv_concat=True, num_key_value_heads=3
        )
        self.mlp = FeedForward(width, inner_dim=7)
        whole = {"gather_output": True, "sequence_parallel": False}
        self.few = ColumnParallelLinear(width, 2, **whole)
        self.tied = ColumnParallelLinear(width, 2, bias=False, **whole)
        self.tied.weight = self.few.weight
        self.frozen = nn.Parameter(torch.randn(1, width), requires_grad=False)
        self.register_buffer("count", torch.randint(100, ()))
        self.register_buffer("mask", torch.rand(5) < 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))

    def forward(self, x):
        x = self.parallel.split_sequence(x + self.frozen, 0)
        x = x + self.attention(self.norm(x))
        x = self.parallel.gather_sequence(x + self.mlp(x), 0)
        return self.few(x) * self.tied(x).cos()


def build(seed=0, wrapper="plain", **options):
    set_random_seed(seed)
    model = Awkward(**options).double()
    if wrapper == "ddp":
        return model.parallel.ddp(model)
    if wrapper == "fsdp":
        return model.parallel.fully_shard(model, [model.mlp])
    return model


def on_one_device(seed=0, **options):
    with ParallelContext.single_device().as_current():
        return build(seed, **options)


def backward(model, parallel):
    """Draws its batch from the global generator, so a lost random state shows in the weights."""
    model(torch.randn(7, 2, 12, dtype=torch.float64)).sin().mean().backward()
    parallel.reduce_gradients(model)


def train(model, optimizer, parallel, steps):
    for _ in range(steps):
        backward(model, parallel)
        optimizer.step()
        optimizer.zero_grad()


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def name_of(layout):
    return "-".join(f"{key}{value}" for key, value in layout.items()) or "alone"
