"""Apply an `init_method` such that every layout gets the same weight. Internal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import is_fake
from mindspeed_mm.models.common.linear import ParallelLinear
from mindspeed_mm.parallel.parameters.pieces import cut_like, local_piece
from mindspeed_mm.random.weights import init_normal_

InitMethod = Callable[[Tensor], object]


@dataclass(frozen=True)
class NormalInit:
    """The one method whose shards can be drawn without the full weight."""

    std: float

    def __call__(self, tensor: Tensor) -> Tensor:
        return nn.init.normal_(tensor, std=self.std)


@torch.no_grad()
def init_weight_(layer: ParallelLinear, method: InitMethod) -> None:
    """Call `method` on the full weight, since it may read the shape, and keep this rank's shard."""
    weight = layer.weight
    if isinstance(method, NormalInit):
        init_normal_(layer, "weight", method.std)
    elif not weight.is_meta and not is_fake(weight):
        dtype = torch.promote_types(weight.dtype, torch.float32)
        full = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="cpu")
        method(full)
        local_piece(weight).copy_(cut_like(layer.shard.cut(full), weight))
