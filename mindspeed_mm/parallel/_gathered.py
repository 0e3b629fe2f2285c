"""Put full parameters into a module for a while, for code that knows nothing of shards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._full_parameter import gather_pieces
from .gradients.reduction import require_same_model
from .mesh.topology import Groups
from .parameters import fsdp_lookup
from .parameters.edits import checksum, sharing_edits
from .parameters.pieces import cut_like, is_fully_sharded, local_piece
from .parameters.shard import shards_of
from .parameters.state_dicts import note_loaded, refuse_renamed
from .parameters.weights import Weight, check_layout, replacing_parameters, weights_of


@contextmanager
def gathering_parameters(module: nn.Module, groups: Groups, device: torch.device) -> Iterator[None]:
    """Do `gathered_parameters` over these groups."""
    with ExitStack() as stack:
        stack.enter_context(fsdp_lookup.set_aside(module))
        for each in module.modules():
            refuse_renamed(each)
        weights = weights_of(module)
        check_layout(weights, groups)
        if groups.stage_host.size > 1:
            require_same_model(weights, groups.stage_host)
        sharded = [w for w in weights if w.shard or is_fully_sharded(w.parameter)]
        if not sharded and groups.stage.size == 1:
            yield
            return
        stand_ins = stack.enter_context(ExitStack())
        has_gradients = any(
            isinstance(w.parameter, _HidesGradient) or w.parameter.grad is not None for w in weights
        )
        for weight in sharded:
            stand_in = _stand_in(weight, _full_copy(weight, device), has_gradients)
            stand_ins.enter_context(_standing_in(weight, stand_in))
        for caller in _modules_around(module, sharded):
            stack.enter_context(caller.register_forward_pre_hook(_refuse_forward, prepend=True))
        with sharing_edits(module, groups, device) as edited, _refusing_shard_edits(sharded):
            yield
        for weight in sharded:
            _keep_slice(weight, weight.name in edited)
        with replacing_parameters(module, "gathered_parameters"):
            stand_ins.close()


@torch.no_grad()
def _full_copy(weight: Weight, device: torch.device) -> Tensor:
    parameter = weight.parameter
    if parameter.is_meta:
        return torch.empty(weight.full_shape, dtype=parameter.dtype, device="meta")
    local = gather_pieces(parameter).detach().to(device)  # a new model is still on the host
    full = local.clone() if weight.shard is None else weight.shard.gather(local)
    return full.to(parameter.device)


class _HidesGradient(nn.Parameter):
    """With `grad=None`, clipping and `zero_grad` would pass over the gradient of the shard."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "The gradients of sharded parameters are out of reach inside gathered_parameters. "
            "Reduce, clip, read or zero them outside the block."
        )

    grad = property(_refuse, _refuse)


def _stand_in(weight: Weight, full: Tensor, has_gradients: bool) -> nn.Parameter:
    kind = _HidesGradient if has_gradients else nn.Parameter
    stand_in = kind(full, full.is_floating_point() or full.is_complex())
    if stand_in.requires_grad:  # so that it has the hook if the block unfreezes it
        stand_in.register_post_accumulate_grad_hook(partial(_refuse_gradient, weight.name))
    stand_in.requires_grad_(weight.parameter.requires_grad)
    return stand_in


@contextmanager
def _standing_in(weight: Weight, stand_in: nn.Parameter) -> Iterator[None]:
    """Give the owners of `weight` the parameter and the `Shard` that they have on one device."""
    declared = [(owner, name, shards_of(owner).get(name)) for owner, name in weight.owners]
    for owner, name, shard in declared:
        owner._parameters[name] = stand_in
        if shard is not None:
            shards_of(owner)[name] = shard.on_one_rank()
    try:
        yield
    finally:
        for owner, name, shard in declared:
            owner._parameters[name] = weight.parameter
            if shard is not None:
                shards_of(owner)[name] = shard


@contextmanager
def _refusing_shard_edits(weights: list[Weight]) -> Iterator[None]:
    """Raise if the block writes to the shards themselves, which leaving it would overwrite."""
    before = [checksum(local_piece(weight.parameter)) for weight in weights]
    yield
    for weight, old in zip(weights, before, strict=True):
        if checksum(local_piece(weight.parameter)) != old:
            raise RuntimeError(
                f"The shard of {weight.name} was changed inside gathered_parameters, by an "
                "optimizer or through a reference from before the block. Take parameters from the "
                "module inside the block, and step outside it."
            )


@torch.no_grad()
def _keep_slice(weight: Weight, edited: bool) -> None:
    owner, name = weight.owners[0]
    full, parameter = owner._parameters[name], weight.parameter
    assert full is not None
    parameter.requires_grad_(full.requires_grad)
    if edited:
        local = full if weight.shard is None else weight.shard.cut(full)
        local_piece(parameter).copy_(cut_like(local, parameter))
        note_loaded(owner, name, parameter)


def _modules_around(model: nn.Module, weights: list[Weight]) -> list[nn.Module]:
    owners = {owner for weight in weights for owner, _ in weight.owners}
    return [module for module in model.modules() if not owners.isdisjoint(module.modules())]


def _refuse_forward(module: nn.Module, _: Any) -> NoReturn:
    raise RuntimeError(
        f"{type(module).__name__} was called, or copied, inside gathered_parameters, but it "
        "computes with shards. Do that outside the block. To compute with a full weight, use "
        "full_parameter(module, name)."
    )


def _refuse_gradient(name: str, _: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name} was used inside gathered_parameters, so its gradient would be lost. For a full "
        "weight with a gradient, use full_parameter(module, name) outside the block."
    )
