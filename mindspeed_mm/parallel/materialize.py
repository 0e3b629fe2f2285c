"""Give a model that was built on the meta device the weights of an ordinary build."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from .weights import cut_like, is_fully_sharded, local_piece, weights_of


@torch.no_grad()
def materialize(model: nn.Module, device: torch.device) -> None:
    _check(model)
    ties = [weight.owners for weight in weights_of(model)]
    known = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not buffer.is_meta
    ]
    model.to_empty(device=device)
    for module, name, buffer in known:
        setattr(module, name, buffer.to(device))
    for (first, first_name), *others in ties:  # to_empty unties parameters
        for module, name in others:
            module._parameters[name] = first._parameters[first_name]
    filled: set[int] = set()
    for module in dict.fromkeys(_children_first(model)):
        if hasattr(module, "reset_parameters"):
            _reset(module, filled, device)


def _check(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        buffers = [pair for pair in module.named_buffers(prefix, False) if pair[1].is_meta]
        for name, tensor in [*module.named_parameters(prefix, False), *buffers]:
            if not tensor.is_meta:
                raise ValueError(
                    f"{name} is on {tensor.device}, and its values would be lost. "
                    "Build the whole model under `with torch.device('meta'):`."
                )
            if not hasattr(module, "reset_parameters"):
                raise ValueError(
                    f"Nothing would fill {name}. Give {type(module).__name__} a method "
                    "reset_parameters() that sets its own parameters and buffers."
                )


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _reset(module: nn.Module, filled: set[int], device: torch.device) -> None:
    """Let `module` draw into plain tensors, as it would when it is built."""
    own = dict(module.named_parameters(recurse=False))
    stand_ins = {
        name: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device=device), p.requires_grad)
        for name, p in own.items()
        if is_fully_sharded(p) or id(p) in filled
    }
    module._parameters.update(stand_ins)
    try:
        module.reset_parameters()  # type: ignore[operator]
    finally:
        module._parameters.update(own)
    for name, values in stand_ins.items():
        if id(own[name]) not in filled:  # a tied parameter keeps its first owner's values
            local_piece(own[name]).copy_(cut_like(values, own[name]))
    filled.update(map(id, own.values()))
