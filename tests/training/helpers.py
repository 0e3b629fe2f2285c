"""A small model with every kind of parameter, and one training step written for any layout."""

import pytest
import torch
import torch.distributed.fsdp  # so that the ranks start with it
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded
from mindspeed_mm.parallel.parameters.weights import weights_of
from mindspeed_mm.random import set_random_seed

WIDTH, BATCH = 12, 6
WRAPPERS = ["plain", "ddp", "fully_shard"]


class Block(nn.Module):
    def __init__(self, heads, kv_heads, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = ParallelAttention(
            query_dim=WIDTH,
            key_dim=WIDTH,
            num_attention_heads=heads,
            hidden_size=4 * heads,
            num_key_value_heads=kv_heads,
            proj_q_bias=True,
            proj_v_bias=True,
            proj_out_bias=True,
            use_qk_norm=True,
            norm_type="rmsnorm",
            is_qkv_concat=False,
            dropout=dropout,
            attention_dropout=0.0,
        )
        self.mlp = FeedForward(WIDTH, inner_dim=7, dropout=dropout)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Model(nn.Module):
    """Plain modules stand before the split, on split tokens and after the gather."""

    def __init__(self, heads=6, kv_heads=3, dropout=0.0, recompute=False, depth=2):
        super().__init__()
        self.parallel, self.recompute = get_parallel_context(), recompute
        self.first = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleList(Block(heads, kv_heads, dropout) for _ in range(depth))
        self.last = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = self.parallel.split_sequence(self.first(x), 0)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return self.last(self.parallel.gather_sequence(x, 0))


def alone(parallel):
    """A single device with the same dtype, in this process."""
    return ParallelContext.single_device(parallel.device, params_dtype=parallel.params_dtype)


def build(parallel, make=Model, **options):
    set_random_seed(0)
    with parallel.as_current():
        model = make(**options).to(parallel.params_dtype)
    return model if torch.get_default_device().type == "meta" else model.to(parallel.device)


def wrap(parallel, model, wrapper):
    return model if wrapper == "plain" else getattr(parallel, wrapper)(model)


def loss_of(parallel, model, seed=0, tokens=7):
    """The mean loss on this replica's samples of one global batch."""
    generator = torch.Generator().manual_seed(seed)
    both = torch.randn(2, tokens, BATCH, 5, generator=generator, dtype=parallel.params_dtype)
    x, target = both.to(parallel.device).chunk(parallel.dp_size, 2)[parallel.dp_rank]
    return (model(x) - target).square().mean()


def whole(model, gradients=False):
    """The parameters or gradients as one device would hold them; None where there is none."""
    found = {}
    for weight in weights_of(model):
        tensor = weight.parameter.grad if gradients else weight.parameter.detach()
        if not weight.parameter.numel():
            tensor = weight.parameter.detach()
        if tensor is not None:
            tensor = _gathered(tensor) if is_fully_sharded(tensor) else tensor
            tensor = tensor if weight.shard is None else weight.shard.gather(tensor)
        found[weight.name.removeprefix("module.")] = tensor
    return found


def _gathered(tensor):
    if not tensor.is_cpu and torch.distributed.get_backend() == "gloo":
        pytest.skip("torch crashes in DTensor.full_tensor() when ranks share a GPU over gloo")
    return tensor.full_tensor()


def assert_same(model, reference, gradients=False, tolerance=1e-10):
    if not next(model.parameters()).is_cpu:  # there the finest dtype is float32
        tolerance = max(tolerance, 1e-4)
    actual, expected = whole(model, gradients), whole(reference, gradients)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 100)
