"""How far each gradient has been averaged, and which parameters a model has given up.

Marks are plain attributes: a weak reference to a parameter would stop torch from swapping it,
which `Module.to` does to FSDP's parameters.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .weights import Weight, is_fully_sharded, local_piece

# What a gradient has yet to be averaged over.
NOTHING, TP_ONLY, EVERYTHING = range(3)


def left_after_backward(parameter: Tensor) -> int:
    """Return what the last backward pass left to do. Clipping or unscaling does not change it."""
    left = getattr(parameter, "_left_to_average", EVERYTHING)
    return min(left, TP_ONLY) if is_fully_sharded(parameter) else left


def left_now(parameter: Tensor) -> int:
    """Like `left_after_backward`, but a gradient that was written to since counts as new."""
    left, grad = left_after_backward(parameter), parameter.grad
    if left == NOTHING and getattr(grad, "_averaged_at", None) != _version(grad):
        return TP_ONLY if is_fully_sharded(parameter) else EVERYTHING
    return left


def mark_averaged(parameter: Any) -> None:
    _mark(parameter, NOTHING)
    parameter.grad._averaged_at = _version(parameter.grad)


def _version(grad: Any) -> int:
    return grad._version + local_piece(grad)._version


def _mark(parameter: Any, left: int) -> None:
    parameter._left_to_average = left
    _hook_once(parameter, _mark_new)


def _mark_new(parameter: Any) -> None:
    parameter._left_to_average = EVERYTHING


def _hook_once(parameter: Tensor, hook: Callable[[Any], None]) -> None:
    hooks = parameter._post_accumulate_grad_hooks or {}
    if parameter.requires_grad and hook not in hooks.values():
        parameter.register_post_accumulate_grad_hook(hook)


@contextmanager
def replacing_parameters(model: nn.Module, call: str) -> Iterator[None]:
    """Mark the parameters that `model` loses in the block, as an optimizer may still hold them."""
    before: set[Any] = set(model.parameters())
    yield
    for parameter in before.difference(model.parameters()):
        parameter._replaced_by = call


def replaced_by(parameter: Tensor) -> str | None:
    return getattr(parameter, "_replaced_by", None)


def follow_ddp(wrapper: DistributedDataParallel, left: int) -> None:
    """Mark the wrapper's gradients with `left` after each backward pass that it averages."""
    follower = _DDPFollower(wrapper, left)
    wrapper.register_forward_pre_hook(follower.before_forward)
    for parameter in wrapper._module_parameters:
        _hook_once(parameter, follower.after_gradient)


class _DDPFollower:
    """DDP skips a backward pass under `no_sync`, or if the forward pass went round the wrapper."""

    def __init__(self, wrapper: DistributedDataParallel, left: int) -> None:
        self._wrapper, self._left, self._expected = weakref.ref(wrapper), left, False

    def before_forward(self, wrapper: Any, _: Any) -> None:
        if torch.is_grad_enabled():
            self._expected = wrapper.require_backward_grad_sync

    def after_gradient(self, _: Tensor) -> None:
        if self._expected:
            self._expected = False
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        for parameter in getattr(self._wrapper(), "_module_parameters", ()):
            if parameter.requires_grad:
                _mark(parameter, self._left)


def follow_fsdp(unit: nn.Module, owners: list[tuple[nn.Module, str]]) -> None:
    """Note which parameters of `unit` get a gradient, as FSDP fills in zeros for the others."""
    hooks = [partial(_note_use, _uses(module), name) for module, name in owners]

    def before_forward(*_: Any) -> None:
        if torch.is_grad_enabled():
            for (module, name), hook in zip(owners, hooks, strict=True):
                _uses(module).setdefault(name, False)
                _hook_once(getattr(module, name), hook)

    unit.register_forward_pre_hook(torch.compiler.disable(before_forward))


def _uses(module: nn.Module) -> dict[str, bool]:
    return module.__dict__.setdefault("_got_gradient", {})


def _note_use(uses: dict[str, bool], name: str, _: Tensor) -> None:
    uses[name] = True


def take_presence(weight: Weight) -> bool:
    """Say whether this rank has a true gradient for `weight`, and start to watch anew."""
    grad = weight.parameter.grad
    if not is_fully_sharded(weight.parameter):
        return grad is not None
    used = [_uses(module).pop(name, True) for module, name in weight.owners]
    return grad is not None and (any(used) or hasattr(grad, "_averaged_at"))
