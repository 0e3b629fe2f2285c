"""Random chains of operators, views and in-place edits give torch's results, or are refused."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mindspeed_mm import stock
from mindspeed_mm.testing import run_ranks
from tests.stock.block import Block, assert_equal, averaged, gradients, noise

# `x` is any earlier tensor, `y` is one of its shape, and `i` and `j` are dims of theirs.
OPERATORS = [
    "x.sin()",
    "x * y",
    "x + y",
    "x.clone()",
    "x.softmax(i)",
    "x.cumsum(i)",
    "x - x.mean(i, keepdim=True)",
    "x.flip(i)",
    "torch.cat([x, y], i)",
    "torch.stack([x, y], i).sum(j)",
    "F.pad(x, (1, 2))",
]
VIEWS = [
    "x.transpose(i, j)",
    "x.transpose(i, j).contiguous()",
    "x.contiguous()",
    "x.flatten(min(i, j), max(i, j))",
    "x.reshape(x.shape[::-1])",
    "x.unflatten(i, (2, -1))",
    "x.unsqueeze(i)",
    "x.narrow(i, 1, x.shape[i] - 1)",
    "x.tensor_split(2, i)[0]",
    "x.select(i, -1)",
    "x[..., ::2]",
    "x[::2]",
    "x.diagonal(0, i, j)",
    "x.double()",
]
EDITS = [
    "x.mul_(1.5)",
    "x.add_(y.cos())",
    "x.copy_(y * 2)",
    "x.masked_fill_(y > 0.1234, 0.5)",
    "x.__setitem__(slice(1, None), y[:-1] * 2)",
    "x.__setitem__((..., 0), 0.25)",
    "x.index_fill_(i, torch.tensor([0]), 2)",
    "x.cumsum_(i)",
]
MODES = [torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode]


def run(steps, *inputs):
    """Return every tensor of the chain, so that those from before an edit are read after it."""
    live = list(inputs)
    for call, x, y, i, j in steps:
        result = eval(call, {"torch": torch, "F": F, "x": live[x], "y": live[y], "i": i, "j": j})
        live += [] if call in EDITS else [result]
    return live


class Model(torch.nn.Module):
    """Reads its block's inputs again after the block."""

    def __init__(self, steps):
        super().__init__()
        self.block = Block(partial(run, steps))

    def forward(self, *leaves):
        inputs = [x.clone() for x in leaves]
        if inputs[0].numel() % 3 == 0 and not torch.is_inference_mode_enabled():
            inputs[1] = inputs[0]  # an inference tensor would not count its edits
        return [*self.block(*inputs), *inputs]


def outcome(model, shape, mode):
    leaves = [noise(*shape, seed=seed).requires_grad_() for seed in range(2)]
    with mode():
        tensors = model(*leaves)
    return tensors, gradients(tensors, leaves)


def random_steps(rng, shape, mode):
    """Grow a chain by steps that torch accepts on plain tensors, in forward and in backward."""
    steps, live = [], [torch.empty(shape)] * 2
    for _ in range(rng.randint(2, 8)):
        x = rng.choice([0, len(live) - 1 if steps else 0, rng.randrange(len(live))])
        y = rng.choice([k for k, each in enumerate(live) if each.shape == live[x].shape])
        call = rng.choice(rng.choice([OPERATORS, OPERATORS, VIEWS, VIEWS, EDITS]))
        step = (call, x, y, *(rng.randrange(live[x].ndim or 1) for _ in "ij"))
        try:
            live = outcome(Model([*steps, step]), shape, mode)[0][:-2]
        except (RuntimeError, IndexError):
            continue
        steps.append(step)
    return steps


def check_chain(seed):
    """Return whether the chain has an edit, and whether it was refused."""
    warnings.simplefilter("ignore", stock.ReplicationWarning)
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 2, 3, 4, 5, 7]) for _ in range(rng.randint(2, 3))]
    dim, mode = rng.randrange(len(shape)), rng.choice(MODES)
    steps = random_steps(rng, shape, mode)
    model = Model(steps)
    stock.parallelize(model, blocks=[model.block], dim=dim)
    edits = any(step[0] in EDITS for step in steps)
    try:
        tensors, gradient = outcome(model, shape, mode)
        assert_equal((tensors, averaged(gradient)), outcome(Model(steps), shape, mode))
    except stock.ShardingError:
        return edits, True
    except Exception as error:
        raise AssertionError(f"{seed=}, {shape=}, {dim=}, {mode.__name__}: {steps}") from error
    return edits, False


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.slow)], ids=str
)
def test_a_chain_is_right_or_refused_on_all_ranks(seeds):
    first, *others = run_ranks(lambda _: [check_chain(seed) for seed in seeds], cp=3)
    assert others == [first, first]
    assert (False, True) not in first  # only an edit is a reason to refuse
    assert first.count((True, False)) > first.count((True, True)) > 0
