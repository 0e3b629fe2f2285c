"""A sharded model's tensors, put together again."""

from __future__ import annotations

from torch import Tensor, nn

from mindspeed_mm.parallel.sharding import named_shards


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that `model` would have on one device, on every rank. A collective."""
    shards = named_shards(model)
    return {
        name: shards[name].gather(tensor) if name in shards else tensor
        for name, tensor in model.state_dict().items()
    }
