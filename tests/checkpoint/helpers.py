"""A small model with every awkward kind of tensor, and training steps for it."""

import torch
from torch import nn

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint.weights import load_weights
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


def weights_of_version(version):
    generator = torch.Generator().manual_seed(version)
    shapes = {"weight": (5, 3), "bias": (5,)}
    return {k: torch.randn(v, generator=generator, dtype=torch.float64) for k, v in shapes.items()}


class Job:
    """A run whose weights, momentum and `extra` each tell which version they belong to."""

    def __init__(self, version, *, alone=False):
        parallel = ParallelContext.single_device() if alone else get_parallel_context()
        with parallel.as_current():
            self.model = ColumnParallelLinear(3, 5).double()
        load_weights(self.model, weights_of_version(version))
        self.version = version
        self.optimizer = torch.optim.SGD(self.model.parameters(), momentum=0.9)
        self.optimizer.state[self.model.bias]["momentum_buffer"] = -self.model.bias.detach()

    def save(self, path, background=False):
        options = {"extra": self.version, "background": background}
        if pending := checkpoint.save(path, self.model, self.optimizer, **options):
            pending.wait()

    def load(self, path):
        """Load, check that everything is of one version on all ranks, and return that."""
        self.version = checkpoint.load(path, self.model, self.optimizer)
        self.assert_whole()
        return self.version

    def assert_whole(self):
        assert_equal(checkpoint.full_state_dict(self.model), weights_of_version(self.version))
        assert self.optimizer.state[self.model.bias]["momentum_buffer"].equal(-self.model.bias)
