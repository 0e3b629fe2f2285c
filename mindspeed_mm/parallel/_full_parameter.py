"""One full parameter, with a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .exchanges.collectives import scale_gradient
from .gradients.ddp import SingleProcessDDP
from .parameters import fsdp_lookup
from .parameters.pieces import is_fully_sharded
from .parameters.shard import Shard, shards_of
from .parameters.state_dicts import refuse_renamed


def full_parameter(module: nn.Module, name: str) -> Tensor:
    """Return one parameter with the shape and the values that it has on one device.

    All ranks must call it, and its backward is a collective too. The gradient of the result reaches
    the shards. Use it for a penalty or for a head of your own, inside `forward` or outside. The
    result has the dtype in which the parameter is stored. Do not write to it: `gathered_parameters`
    is for that.

    Args:
        module: The parameter's owner, or any module around it.
        name: A name from `module.named_parameters()`, such as "blocks.0.attn.proj_out.weight".
    """
    owner, own_name = _owner_of(module, name)
    parameter = owner._parameters[own_name]
    assert parameter is not None
    shard = shards_of(owner).get(own_name) or _shard_by_tie(module, parameter)
    local = gather_pieces(fsdp_lookup.differentiable(owner, parameter))
    return local if shard is None or shard.group.size == 1 else shard.gather(shard.used(local))


def _owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    if isinstance(module, DistributedDataParallel | SingleProcessDDP) and not name.startswith(
        "module."
    ):
        module = module.module
    *path, own_name = name.split(".")
    owner: Any = module
    for step in path:
        owner = getattr(owner, step, None)
    if isinstance(owner, nn.Module):
        refuse_renamed(owner)
        if owner._parameters.get(own_name) is not None:
            return owner, own_name
    examples = [known for known, _ in module.named_parameters()][:3]
    raise ValueError(
        f"{type(module).__name__} has no parameter {name!r}. Pass a name from its "
        f"named_parameters(), such as {examples}."
    )


def _shard_by_tie(model: nn.Module, parameter: Tensor) -> Shard | None:
    for module in model.modules():
        for name, shard in shards_of(module).items():
            if module._parameters.get(name) is parameter:
                return shard
    return None


def gather_pieces(tensor: Any) -> Tensor:
    """Undo FSDP's sharding. As in FSDP, a piece's gradient is the mean over the ranks."""
    if not is_fully_sharded(tensor):
        return tensor
    if torch.is_inference_mode_enabled():  # which DTensor does not support
        with torch.inference_mode(False), torch.no_grad():
            return gather_pieces(tensor)
    from torch.distributed.tensor import Partial  # takes a second to import

    mesh = tensor.device_mesh
    full = tensor.to(mesh.device_type).full_tensor(grad_placements=[Partial()] * mesh.ndim)
    return scale_gradient(full, 1 / mesh.size())
