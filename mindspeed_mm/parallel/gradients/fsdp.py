"""Apply torch's FSDP2 over the ranks that hold the same shards. Internal."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.parallel.mesh.communicators import form_communicator
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.fsdp_parity import (
    adapt_unit,
    leave_out_of_order,
    prefetch_with,
)
from mindspeed_mm.parallel.parameters.shard import shards_of
from mindspeed_mm.parallel.parameters.state_dicts import guard_state_dict, note_loaded
from mindspeed_mm.parallel.parameters.weights import Weight, weights_of

from .ddp import ONE_WRAPPER, refuse_options


def fully_shard(
    model: nn.Module,
    blocks: Iterable[nn.Module] | None,
    groups: Groups,
    device: torch.device,
    options: dict[str, Any],
) -> None:
    refuse_options(options, "mesh")
    group = groups.dp_cp
    if group.process_group is None:
        if changes := sorted(options.keys() & {"mp_policy", "offload_policy"}):
            raise ValueError(f"{changes} need FSDP, hence a process group. Start under torchrun.")
        return
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(ONE_WRAPPER)
    _warn_of_rounded_inputs(options.get("mp_policy"))
    weights = weights_of(model)
    ignored = _unfit_for_fsdp(weights) | set(options.pop("ignored_params", None) or ())
    for weight in weights:
        for owner, name in weight.owners:
            guard_state_dict(owner)
            if weight.shard is None:  # its pieces are taken from a full tensor, and not drawn
                note_loaded(owner, name, weight.parameter)
    options = options | {"ignored_params": ignored}
    experts, units = _expert_units(model, weights), _units(model, blocks, weights)
    stacks = _stacks_of_experts(weights, groups)
    placed = {"shard_placement_fn": partial(_even_dim, stacks)} if stacks else {}
    # A number of ranks to reshard to counts those of DP x CP, and torch needs dim 0 for it.
    partly = type(options.get("reshard_after_forward")) is int
    if experts:
        for_experts = placed | options | ({"reshard_after_forward": True} if partly else {})
        _wrap(experts, groups.expert_dp, "expert_dp", groups, device, for_experts)
    taken = {module for unit in experts for module in unit.modules()}
    dense = [unit for unit in [*units, model] if unit not in taken]
    _wrap(dense, group, "dp_cp", groups, device, options if partly else placed | options)
    _prefetch_experts([unit for unit in units if unit not in taken], experts)


def _wrap(
    units: list[Any],
    group: Group,
    axis: str,
    groups: Groups,
    device: torch.device,
    options: dict[str, Any],
) -> None:
    from torch.distributed import fsdp  # takes a second to import

    assert group.process_group is not None
    form_communicator(group, groups.stage_host, device)
    mesh = DeviceMesh.from_group(group.process_group, device.type, mesh_dim_names=(axis,))
    for unit in units:
        wrapped = fsdp.fully_shard(unit, mesh=mesh, **options)
        if group.backend != "nccl":  # the others do not all have an averaging reduction
            wrapped.set_force_sum_reduction_for_comms(True)
        adapt_unit(wrapped)


def _expert_units(model: nn.Module, weights: list[Weight]) -> list[nn.Module]:
    """Return the outermost owners of sharded experts. They need units with a mesh of their own."""
    owners = {owner for weight in weights if weight.is_expert_shard for owner, _ in weight.owners}
    inner = {module for owner in owners for module in owner.modules() if module is not owner}
    return [module for module in model.modules() if module in owners - inner]


def _stacks_of_experts(weights: list[Weight], groups: Groups) -> dict[nn.Parameter, int]:
    """Return each with the number of ranks that FSDP shards it over. Without EP they count too."""
    return {
        weight.parameter: weight.data_parallel_group(groups).size
        for weight in weights
        for owner, name in weight.owners
        if name in shards_of(owner) and shards_of(owner)[name].of_experts
    }


def _even_dim(stacks: dict[nn.Parameter, int], parameter: nn.Parameter) -> Any:
    """A rank may hold fewer experts than FSDP has ranks, and FSDP would pad them to that many."""
    from torch.distributed.tensor import Shard

    ranks = stacks.get(parameter, 1)
    return Shard(next((dim for dim, n in enumerate(parameter.shape) if n % ranks == 0), 0))


def _prefetch_experts(blocks: list[Any], experts: list[nn.Module]) -> None:
    """Gather a block's experts during its attention, before the host waits for the counts."""
    for unit in experts:
        leave_out_of_order(unit)
    for block in blocks:
        if len(inside := [module for module in block.modules() if module in experts]) == 1:
            prefetch_with(block, inside[0])


def _warn_of_rounded_inputs(policy: Any) -> None:
    dtype = getattr(policy, "param_dtype", None)
    if dtype in (torch.bfloat16, torch.float16) and policy.cast_forward_inputs:
        warnings.warn(
            f"This mp_policy rounds the inputs of the model and of each block to {dtype}, "
            "timesteps and rotary tables included, which changes the results. Pass "
            "MixedPrecisionPolicy(..., cast_forward_inputs=False), and cast the hidden states "
            "yourself.",
            stacklevel=4,
        )


def _unfit_for_fsdp(weights: list[Weight]) -> set[nn.Parameter]:
    """FSDP takes no empty tensor, no scalar, and trains one dtype. The rest stays as it is."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        if weight.parameter.requires_grad:  # full sizes, so that all TP ranks choose alike
            sizes[weight.parameter.dtype] += math.prod(weight.full_shape)
    rare = {dtype for dtype, _ in sizes.most_common()[1:]}
    parameters = (weight.parameter for weight in weights)
    return {
        p
        for p in parameters
        if not p.numel() or not p.dim() or (p.requires_grad and p.dtype in rare)
    }


def _units(
    model: nn.Module, blocks: Iterable[nn.Module] | None, weights: list[Weight]
) -> list[nn.Module]:
    """Return the modules that are gathered on their own, the inner ones first."""
    chosen = set(_list_entries(model) if blocks is None else blocks) - {model}
    modules = list(model.modules())
    if foreign := chosen.difference(modules):
        raise ValueError(
            f"blocks holds a {type(foreign.pop()).__name__} that is not part of the model. "
            "Pass submodules of the model, such as model.blocks."
        )
    ties = [{module for module, _ in w.owners} for w in weights if len(w.owners) > 1]

    def stands_alone(block: nn.Module) -> bool:
        inside = set(block.modules())
        return all(tie <= inside or not tie & inside for tie in ties)

    return [m for m in reversed(modules) if m in chosen and stands_alone(m)]


def _list_entries(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the entries of the outermost `ModuleList`s, which in a transformer are its blocks."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from _list_entries(child)
