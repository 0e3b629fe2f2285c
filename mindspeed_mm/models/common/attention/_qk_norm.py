"""The norms on attention's queries or keys."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.models.common.normalize import at_least_float32, normalize
from mindspeed_mm.parallel import ParallelContext, local_parameter
from mindspeed_mm.parallel.exchanges.collectives import AllReduce
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import Part, Shard
from mindspeed_mm.parallel.parameters.sharding import declare_shard


class RMSNormAcrossHeads(ParallelLayer):
    """An RMS norm over all heads, whose statistics are all-reduced over the TP ranks."""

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

    def forward(self, x: Tensor, meanwhile: Callable[[], object] | None = None) -> Tensor:
        """Normalise [..., h/tp, e]. `meanwhile` runs while the ranks' sums are in flight."""
        flat = x.flatten(-2)
        weight = None if self.weight is None else local_parameter(self, "weight")
        if self.shard.group.size == 1:
            return backends.rms_norm(flat, weight, self.eps).view(x.shape)
        wide = at_least_float32(flat)
        # A shared key/value head counts on the first rank that holds it: the others skip it.
        skipped = flat.shape[-1] - sum(run.local.size for run in self.shard.owned_runs)
        counted = wide[..., skipped:] if skipped else wide
        squares = AllReduce(self.shard.group).start((counted * counted).sum(-1, keepdim=True))
        if meanwhile is not None:
            meanwhile()
        normed = (wide * torch.rsqrt(squares() / self.shard.length + self.eps)).to(x.dtype)
        return (normed if weight is None else normed * weight).view(x.shape)


def build_qk_norm(
    features: Part,
    head_dim: int,
    kind: str | None,
    across_heads: bool,
    eps: float,
    affine: bool,
    parallel: ParallelContext,
) -> nn.Module:
    kinds = ("rmsnorm",) if across_heads else ("layernorm", "rmsnorm", "zero_centered_rmsnorm")
    if kind is None or kind not in kinds:
        raise ValueError(
            f"use_qk_norm with qk_norm_across_heads={across_heads} needs a norm_type in "
            f"{kinds}, got {kind!r}."
        )
    if across_heads:
        return RMSNormAcrossHeads(features, eps, affine, parallel)
    return normalize(head_dim, eps=eps, affine=affine, norm_type=kind, parallel=parallel)
