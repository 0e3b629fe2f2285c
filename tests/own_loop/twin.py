"""A small language model from our layers, and the same model in plain torch."""

import torch
import torch.distributed.fsdp  # so that the ranks start with it
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.random import set_random_seed

WORDS, WIDTH, HEADS, HEAD, INNER, BATCH = 11, 8, 3, 2, 5, 4
F64 = {"params_dtype": torch.float64, "init_method_std": 0.3}


class PlainAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj_q = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.proj_k = nn.Linear(WIDTH, HEAD, bias=False)
        self.proj_v = nn.Linear(WIDTH, HEAD, bias=False)
        self.proj_out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x):
        q = self.proj_q(x).unflatten(-1, (HEADS, HEAD))
        scores = torch.einsum("sbhe,tbe->bhst", q, self.proj_k(x)) / HEAD**0.5
        out = torch.einsum("bhst,tbe->sbhe", scores.softmax(-1), self.proj_v(x))
        return self.proj_out(out.flatten(2))


class Block(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = PlainAttention() if plain else our_attention()
        self.up = (nn.Linear if plain else ColumnParallelLinear)(WIDTH, INNER)
        self.down = (nn.Linear if plain else RowParallelLinear)(INNER, WIDTH)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.down(self.up(x).tanh())


def our_attention():
    """Its one key/value head is held by all TP ranks."""
    biases = {f"proj_{role}_bias": False for role in ("q", "k", "v", "out")}
    return ParallelAttention(
        WIDTH, None, HEADS, HEADS * HEAD, num_key_value_heads=1, is_qkv_concat=False, **biases
    )


class Model(nn.Module):
    def __init__(self, plain=False):
        super().__init__()
        self.parallel = None if plain else get_parallel_context()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(plain) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids, with_head=True):
        x = self.embed(ids)
        x = self.parallel.split_sequence(x, 0) if self.parallel else x
        for block in self.blocks:
            x = block(x)
        x = self.parallel.gather_sequence(x, 0) if self.parallel else x
        return (self.head(x) if with_head else x).clone()  # FSDP warns of an output that is a view


def pair(seed=0):
    """Return our model and its plain twin, with equal weights."""
    set_random_seed(seed)
    twin, model = Model(plain=True).double(), Model().double()
    model.load_state_dict(twin.state_dict())
    return model, twin


def batch(seed, parallel=None):
    """Return ids and labels: this replica's samples, or without a context all of them."""
    generator = torch.Generator().manual_seed(seed)
    both = torch.randint(WORDS, (2, 5 + seed % 3, BATCH), generator=generator)
    return both if parallel is None else both.chunk(parallel.dp_size, 2)[parallel.dp_rank]


def loss_of(model, seed, parallel=None):
    ids, labels = batch(seed, parallel)
    return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())


def train(model, optimizer, parallel=None, seeds=(0, 1)):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed, parallel).backward()
        if parallel is not None:
            parallel.reduce_gradients(model)
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5, weight_decay=0.01)


def assert_twins(model, twin):
    assert_close(dict(full_state_dict(model)), dict(twin.state_dict()), rtol=1e-9, atol=1e-9)
