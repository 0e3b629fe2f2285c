"""Give a model that was built on the meta device the weights of an ordinary build.

A module that has `awaits_stored_weights` is not reset. The `_load_stored_weights` of a module
around it reads its weights from files.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from mindspeed_mm.backends.torch_internals import TorchDispatchMode, is_in_place

from .pieces import cut_like, is_fully_sharded, local_piece
from .weights import weights_of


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
    modules = [m for m in dict.fromkeys(_children_first(model)) if not _is_stored(m)]
    modules = [m for m in modules if hasattr(m, "reset_parameters")]
    with _FullDraws() if any(map(is_fully_sharded, model.parameters())) else nullcontext():
        for module in sorted(modules, key=lambda m: getattr(m, "added_after_build", False)):
            _reset(module, filled, device)
    for module in list(model.modules()):
        if _is_stored(module) and hasattr(module, "_load_stored_weights"):
            module._load_stored_weights()  # type: ignore[operator]


def _is_stored(module: nn.Module) -> bool:
    return "awaits_stored_weights" in vars(module)


class _FullDraws(TorchDispatchMode):
    """Keep a parent that redraws a child's weight from giving each of FSDP's pieces one draw."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in op.tags and is_in_place(op)
        if not (draws and is_fully_sharded(args[0])):
            return op(*args, **(kwargs or {}))
        target, piece = args[0], local_piece(args[0])
        full = op(piece.new_empty(target.shape), *args[1:], **(kwargs or {}))
        piece.copy_(cut_like(full, target))
        return target


def _check(model: nn.Module) -> None:
    loaders = (m for m in model.modules() if _is_stored(m) and hasattr(m, "_load_stored_weights"))
    loaded = {module for loader in loaders for module in loader.modules()}
    for prefix, module in model.named_modules():
        if _is_stored(module) and module not in loaded:
            raise ValueError(
                f"{prefix or type(module).__name__} is only a part of the model that waits for its "
                "stored weights. Materialize the whole result of from_pretrained."
            )
        buffers = [pair for pair in module.named_buffers(prefix, False) if pair[1].is_meta]
        for name, tensor in [*module.named_parameters(prefix, False), *buffers]:
            if not tensor.is_meta:
                raise ValueError(
                    f"{name} is on {tensor.device}, and its values would be lost. "
                    "Build the whole model under `with torch.device('meta'):`."
                )
            if not (hasattr(module, "reset_parameters") or _is_stored(module)):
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
