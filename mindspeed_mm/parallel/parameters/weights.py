"""The one record of what a parameter needs.

It gives the parameter's shard, the ranks that hold copies, and how far the gradient is reduced.

Reduction, clipping, the guard, the drift check and checkpoints all read it.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import ALONE, Groups

from .fsdp_internals import is_unit
from .parameter_state import Left, ParameterState, state_of
from .pieces import is_fully_sharded as is_fully_sharded
from .pieces import local_piece as local_piece
from .shard import Shard, shards_of


@dataclass(eq=False)
class Weight:
    """One parameter, however many modules it is tied into."""

    name: str
    parameter: nn.Parameter
    shard: Shard | None = None  # None if all ranks hold all of it, but for FSDP
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def full_shape(self) -> tuple[int, ...]:
        shape = self.parameter.shape
        return tuple(shape if self.shard is None else self.shard.full_shape(shape))

    @property
    def state(self) -> ParameterState:
        return state_of(self.parameter)

    @property
    def is_expert_shard(self) -> bool:
        return self.shard is not None and self.shard.of_experts

    def data_parallel_group(self, groups: Groups) -> Group:
        """Return the ranks with the same shard and other tokens, over which FSDP shards it."""
        return groups.expert_dp if self.is_expert_shard else groups.dp_cp

    def copies(self, groups: Groups) -> Group:
        """Return the ranks that hold the same elements as this one."""
        if is_fully_sharded(self.parameter):
            return ALONE if self.shard else groups.tp
        return self.data_parallel_group(groups) if self.shard else groups.stage

    def left_to_average(self, left: int, groups: Groups) -> Group:
        """Return the ranks over which a gradient that has come so far is still to be averaged."""
        # Stock DDP runs over DP x CP, which need not be all of an expert's copies.
        if left == Left.EVERYTHING or (left == Left.TP and self.is_expert_shard):
            return self.copies(groups)
        return ALONE if left == Left.NOTHING or self.shard else groups.tp


def weights_of(model: nn.Module) -> list[Weight]:
    """Return the parameters of `model`, in the order of `model.parameters()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected the model, got a {type(model).__name__}. Only modules know which of their "
            "parameters are shards. For several models, pass nn.ModuleList([first, second])."
        )
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules():
        if is_unit(module):
            module.reshard()  # stock FSDP2 leaves gathered stand-ins in place after a lone forward
        for name, parameter in module._parameters.items():
            if parameter is None:
                continue
            weight = found.setdefault(
                id(parameter), Weight(f"{prefix}.{name}".lstrip("."), parameter)
            )
            weight.owners.append((module, name))
            shard = shards_of(module).get(name)
            if shard is not None and shard.group.size > 1:
                weight.shard = shard
    return list(found.values())


def check_layout(weights: list[Weight], groups: Groups) -> None:
    """Raise if a parameter is sharded over other ranks than `groups` assumes."""
    meshes = {}
    for weight in weights:
        axis, group = ("EP", groups.ep) if weight.is_expert_shard else ("TP", groups.tp)
        if weight.shard is not None and weight.shard.group.ranks != group.ranks:
            raise ValueError(
                f"{weight.name} is sharded over the ranks {weight.shard.group.ranks}, which are "
                f"not this context's {axis} group. Use the context that the model was built in."
            )
        if is_fully_sharded(weight.parameter):
            mesh = weight.parameter.device_mesh  # type: ignore[attr-defined]
            meshes[mesh, weight.data_parallel_group(groups)] = weight.name
    for (mesh, group), name in meshes.items():
        ranks = sorted(mesh.mesh.flatten().tolist())
        if ranks != sorted(group.ranks):
            raise ValueError(
                f"FSDP has sharded {name} over the ranks {ranks}, but the ranks that hold the same "
                f"shards are {sorted(group.ranks)}. Use parallel.fully_shard(model)."
            )


@contextmanager
def replacing_parameters(model: nn.Module, call: str) -> Iterator[None]:
    """Record the parameters that `model` loses in the block. An optimizer may still hold them."""
    before = set(model.parameters())
    yield
    for parameter in before.difference(model.parameters()):
        state_of(parameter).replaced_by = call
