"""Helpers for code that may be traced, by the compiler or on fake tensors. Internal."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .torch_internals import is_fake, mark_constant
from .transfer import to_device

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_when_traced(function: _Function) -> _Function:
    """Have torch.compile call the function while it traces, and keep the result."""
    mark_constant(function)
    return function


def strides_are_hidden() -> bool:
    """Say whether this may be a Function's backward, which torch.compile traces without strides."""
    return torch.compiler.is_compiling() and not torch.is_grad_enabled()


def constant(build: Callable[..., Tensor], like: Tensor, *arguments: Hashable) -> Tensor:
    """Return `build(*arguments, device=like.device)`, kept between calls on real tensors."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return build(*arguments, device=like.device)
    return _kept_constant(build, like.device, *arguments)


@functools.lru_cache(maxsize=64)
def _kept_constant(build: Callable[..., Tensor], device: torch.device, *arguments: Any) -> Tensor:
    with torch.inference_mode(False):  # training may reuse what generation built
        # Numbers that go straight to a device would make the host wait for it.
        return to_device([build(*arguments, device=torch.device("cpu"))], device)[0]


def has_values(x: Any) -> bool:
    """Whether the host may look at the elements of `x`, which it cannot in a trace or a plan."""
    if torch.compiler.is_compiling():
        return False
    return not (isinstance(x, Tensor) and (x.is_meta or is_fake(x)))
