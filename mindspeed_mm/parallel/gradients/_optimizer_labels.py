"""Keep an optimizer from loading the state of another rank's shards."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from mindspeed_mm.parallel.mesh.group import Group

_LABEL = "tensor_parallel_shard"


def label_state(tp: Group, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook that says whose shards a state dict holds, without a key that a reader might meet."""
    result: Any = OrderedDict(state)
    result._metadata = {_LABEL: [tp.rank, tp.size]}
    return result


def require_own_state(optimizer: Optimizer, state: Mapping[str, Any], tp: Group) -> None:
    rank, size = getattr(state, "_metadata", {}).get(_LABEL, (tp.rank, tp.size))
    if state.get("state") and (rank, size) != (tp.rank, tp.size):
        raise RuntimeError(
            f"This state of {type(optimizer).__name__} is that of the shards of tensor-parallel "
            f"rank {rank} of {size}, but this is rank {tp.rank} of {tp.size}. Save and load with "
            "mindspeed_mm.checkpoint, or let each rank keep a file of its own. "
            "parallel.gathered_parameters gives full tensors only in the model's state dict."
        )
