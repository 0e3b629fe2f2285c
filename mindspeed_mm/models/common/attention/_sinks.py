"""The learned sinks of an attention layer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import Shard
from mindspeed_mm.parallel.parameters.sharding import declare_shard


class Sinks(ParallelLayer):
    """One score for each head, sharded like the heads."""

    def __init__(self, heads: Partition, parallel: ParallelContext) -> None:
        super().__init__(parallel)
        shard = Shard.of(0, [heads], parallel.groups.tp)
        self.weight = nn.Parameter(torch.zeros(shard.local_length, dtype=parallel.params_dtype))
        declare_shard(self, "weight", shard)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self) -> Tensor:
        """Return this rank's scores, [h/tp]."""
        return local_parameter(self, "weight")
