"""The QK norm whose statistics span all heads, and so all tensor-parallel ranks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.parallel import ParallelContext, local_parameter
from mindspeed_mm.parallel.collectives import all_reduce
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.sharding import Part, Shard, declare_shard


class RMSNormAcrossHeads(ParallelLayer):
    """An RMS norm over features of which this rank holds its span of `features`."""

    weight: nn.Parameter | None

    def __init__(self, features: Part, eps: float, affine: bool, parallel: ParallelContext) -> None:
        super().__init__(parallel)
        self.shard, self.eps = Shard.of(0, [features], parallel.groups.tp), eps
        ones = torch.ones(self.shard.local_length, dtype=parallel.params_dtype)
        self.register_parameter("weight", nn.Parameter(ones) if affine else None)
        if affine:
            declare_shard(self, "weight", self.shard)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise [..., h/tp, e]."""
        flat = x.flatten(-2)
        weight = None if self.weight is None else local_parameter(self, "weight")
        if self.shard.group.size == 1:
            return backends.rms_norm(flat, weight, self.eps).view(x.shape)
        wide = at_least_float32(flat)
        # A shared key/value head counts on the first rank that holds it: the others skip it.
        skipped = flat.shape[-1] - sum(run.local.size for run in self.shard.owned_runs)
        squares = all_reduce(wide[..., skipped:].square().sum(-1, keepdim=True), self.shard.group)
        normed = (wide * torch.rsqrt(squares / self.shard.length + self.eps)).to(x.dtype)
        return (normed if weight is None else normed * weight).view(x.shape)
