"""A model's parameters as training sees them: each one once, with its shard and FSDP's piece."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .partition import Span
from .sharding import Shard, shards_of
from .topology import Groups


@dataclass(eq=False)
class Weight:
    """One parameter, however many modules it is tied into."""

    name: str
    parameter: nn.Parameter
    shard: Shard | None = None  # None if all TP ranks hold all of it
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = self.parameter.shape
        return tuple(shape if self.shard is None else self.shard.whole_shape(shape))


def weights_of(model: nn.Module) -> list[Weight]:
    """Return the parameters of `model`, in the order of `model.parameters()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected the model, got a {type(model).__name__}. Only modules know which of their "
            "parameters are shards. For several models, pass nn.ModuleList([first, second])."
        )
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules():
        if hasattr(module, "set_reshard_after_forward"):
            module.reshard()  # FSDP2 leaves gathered stand-ins in place after a lone forward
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
    """Raise if a parameter is spread over other ranks than `groups` assumes."""
    meshes = {}
    for weight in weights:
        if weight.shard is not None and weight.shard.group.ranks != groups.tp.ranks:
            raise ValueError(
                f"{weight.name} is sharded over the ranks {weight.shard.group.ranks}, which are "
                "not this context's TP group. Use the context that the model was built in."
            )
        if is_fully_sharded(weight.parameter):
            meshes[weight.parameter.device_mesh] = weight.name  # type: ignore[attr-defined]
    for mesh, name in meshes.items():
        ranks = sorted(mesh.mesh.flatten().tolist())
        if ranks != sorted(groups.dp_cp.ranks):
            raise ValueError(
                f"FSDP has spread {name} over the ranks {ranks}, but the ranks that hold the same "
                f"shards are {sorted(groups.dp_cp.ranks)}. Use parallel.fully_shard(model)."
            )


def is_fully_sharded(tensor: Tensor) -> bool:
    """Say whether this is a DTensor, without paying for the import of that class."""
    return hasattr(tensor, "device_mesh")


def local_piece(tensor: Any) -> Tensor:
    """Return the elements that this rank stores. Writing to them changes `tensor`."""
    return tensor._local_tensor if is_fully_sharded(tensor) else tensor


def local_spans(tensor: Any) -> list[Span]:
    """Return where `local_piece(tensor)` lies along each dim of `tensor`."""
    spans = [Span(0, size) for size in tensor.shape]
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        if placement.is_shard():
            mesh, outer = tensor.device_mesh, spans[placement.dim]
            step = -(-outer.size // mesh.size(axis))
            chunk = Span(0, step).shifted(step * mesh.get_local_rank(axis))
            spans[placement.dim] = chunk.within(Span(0, outer.size)).shifted(outer.start)
    return spans


def cut_like(whole: Tensor, tensor: Tensor) -> Tensor:
    """Return the view of `whole` that corresponds to `local_piece(tensor)`."""
    return whole[tuple(slice(*span) for span in local_spans(tensor))]
