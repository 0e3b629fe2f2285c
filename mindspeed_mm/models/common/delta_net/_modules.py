"""The small modules that hold a delta net's parameters, beside its linear layers."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.pieces import cut_like, local_piece
from mindspeed_mm.parallel.parameters.shard import Shard, shards_of
from mindspeed_mm.parallel.parameters.sharding import declare_shard
from mindspeed_mm.random.seeds import draw_seed


class ConvolutionWeight(ParallelLayer):
    """The taps of each channel. The core applies them, once a rank has the full sequence."""

    weight: nn.Parameter

    def __init__(self, channels: Shard, taps: int, parallel: ParallelContext) -> None:
        super().__init__(parallel)
        add_shard(self, "weight", channels, 1, taps)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        std = self.parallel.settings.init_method_std
        draw_shard(self, "weight", lambda full, source: full.normal_(std=std, generator=source))


class GatedRMSNorm(ParallelLayer):
    """An RMS norm of each head, times the SiLU of a gate. All heads share the weight."""

    def __init__(self, dim: int, eps: float, parallel: ParallelContext) -> None:
        super().__init__(parallel)
        self.eps, self.weight = eps, nn.Parameter(torch.ones(dim, dtype=parallel.params_dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return (backends.rms_norm(x, self.weight, self.eps) * F.silu(gate)).to(x.dtype)


def add_shard(module: ParallelLayer, name: str, rows: Shard, *shape: int) -> None:
    values = torch.empty(rows.local_length, *shape, dtype=module.parallel.params_dtype)
    module.register_parameter(name, nn.Parameter(values))
    declare_shard(module, name, rows)


@torch.no_grad()
def draw_shard(
    module: nn.Module, name: str, draw: Callable[[Tensor, torch.Generator], Tensor]
) -> None:
    """Draw a small parameter in full, so that its values do not depend on the layout."""
    parameter, shard = getattr(module, name), shards_of(module)[name]
    if has_values(parameter):
        full = torch.empty(shard.full_shape(parameter.shape), dtype=torch.float32, device="cpu")
        values = shard.cut(draw(full, torch.Generator().manual_seed(draw_seed())))
        local_piece(parameter).copy_(cut_like(values, parameter).to(parameter.dtype))
