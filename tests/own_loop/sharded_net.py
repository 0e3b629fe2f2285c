"""One small network in plain torch and in our layers, with every kind of shard."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed.fsdp  # so that the ranks start with it
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding, VocabParallelHead
from mindspeed_mm.parallel import Partition

VOCABULARY, WIDTH, INNER = 7, 6, 5
SETTINGS = {"params_dtype": torch.float64, "sequence_parallel": False}


class Block(nn.Module):
    def __init__(self, tp):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if tp is None:
            self.fused, self.down = nn.Linear(WIDTH, 2 * INNER), nn.Linear(INNER, WIDTH)
            self.shared, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
            return
        self.fused = ColumnParallelLinear(
            WIDTH, 2 * INNER, parts=[Partition.balanced(INNER, tp)] * 2
        )
        self.down = RowParallelLinear(INNER, WIDTH)
        # Both ranks hold rows 2 and 3, as they would a key/value head. Rank 1 has no gate.
        rows = [(0, 4), (2, WIDTH)] if tp == 2 else [(0, WIDTH)]
        self.shared = ColumnParallelLinear(WIDTH, WIDTH, parts=[rows], gather_output=True)
        self.gate = ColumnParallelLinear(WIDTH, 1, gather_output=True)

    def forward(self, x):
        values, gates = self.fused(self.norm(x)).tensor_split(2, -1)
        return self.shared(x) * self.gate(x).sigmoid() + self.down(values * gates.tanh())


class Net(nn.Module):
    """`tp=None` is plain torch. `extra(net)` is added to the result, inside `forward`."""

    def __init__(self, tp, extra=None):
        super().__init__()
        self.extra = extra
        self.embed = (nn.Embedding if tp is None else VocabParallelEmbedding)(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(tp)])
        if tp is None:
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
            self.head.weight = self.embed.weight
        else:
            self.head = VocabParallelHead(WIDTH, VOCABULARY, tied_to=self.embed)

    def forward(self, ids):
        x = self.blocks[0](self.embed(ids))
        logits = getattr(self.head, "logits", self.head)(x)
        return logits if self.extra is None else logits + self.extra(self, x)


def twins(parallel, wrapper="plain"):
    """Return our network, wrapped, and the plain one with the same weights."""
    torch.manual_seed(0)
    plain, ours = Net(None).double(), Net(parallel.tp_size).double()
    ours.load_state_dict(plain.state_dict())
    return ours if wrapper == "plain" else getattr(parallel, wrapper)(ours), plain


def batch(seed):
    """Ids, and the gradient of the logits."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (4, 3), generator=generator)
    return ids, torch.randn(4, 3, VOCABULARY, generator=generator, dtype=torch.float64)


def assert_same(model, plain):
    """Compare the weights, and the results, which also read each rank's copy of shared rows."""
    assert_close(full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=1e-12)
    with torch.no_grad():
        assert_close(model(batch(0)[0]), plain(batch(0)[0]), rtol=0, atol=1e-10)


def xavier(model):
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.numel():
            nn.init.xavier_uniform_(parameter)


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
