"""Run a function as the one block of a parallelized model."""

import warnings

import torch
import torch.distributed as dist
from torch import nn

from mindspeed_mm import stock


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *others):
        return self.function(x, *others)


def sharded(function, dim=1):
    """Return a model that calls `function` with its first argument sharded along `dim`."""
    warnings.simplefilter("ignore", stock.ReplicationWarning)
    block = Block(function)
    return stock.parallelize(block, blocks=[block], dim=dim)


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradients(outputs, leaves):
    """Return the leaves' gradients, end to end, for a random upstream gradient."""
    outputs = [y for y in outputs if y.requires_grad]
    upstream = [noise(*y.shape, seed=100 + i).to(y.dtype) for i, y in enumerate(outputs)]
    torch.autograd.backward(outputs, upstream)
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).ravel() for x in leaves])


def averaged(gradient):
    """Do what `reduce_gradients` does."""
    dist.all_reduce(gradient)
    return gradient / dist.get_world_size()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10, equal_nan=True)
