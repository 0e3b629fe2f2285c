"""Keep an optimizer from loading the state of another rank's shards."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups


def _axes(groups: Groups) -> dict[str, Group]:
    return {"tensor": groups.tp, "expert": groups.ep}


def label_state(groups: Groups, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook that says whose shards a state dict holds, without a key that a reader might meet."""
    result: Any = OrderedDict(state)
    result._metadata = {f"{k}_parallel_shard": [g.rank, g.size] for k, g in _axes(groups).items()}
    return result


def require_own_state(optimizer: Optimizer, state: Mapping[str, Any], groups: Groups) -> None:
    for kind, group in _axes(groups).items():
        own = group.rank, group.size
        rank, size = getattr(state, "_metadata", {}).get(f"{kind}_parallel_shard", own)
        if state.get("state") and (rank, size) != own:
            raise RuntimeError(
                f"This state of {type(optimizer).__name__} is that of the shards of "
                f"{kind}-parallel rank {rank} of {size}, but this is rank {group.rank} of "
                f"{group.size}. Save and load with mindspeed_mm.checkpoint, or let each rank keep "
                "a file of its own. parallel.gathered_parameters gives full tensors only in the "
                "model's state dict."
            )
