"""From each rank's term of a gradient to the gradient of the mean of all ranks' losses."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn

from .sharding import named_shards
from .topology import Groups


def reduce_gradients(model: nn.Module, groups: Groups) -> None:
    """Average each gradient over the ranks that hold a copy of its parameter."""
    shards = named_shards(model)
    for name, parameter in model.named_parameters():
        sharded = name in shards and shards[name].group.size > 1
        group = groups.dp_cp if sharded else groups.stage
        if parameter.grad is not None and group.size > 1:
            parameter.grad.div_(group.size)
            dist.all_reduce(parameter.grad, group=group.process_group)
