"""Declare a module's parameter a shard, so that its uses get the right gradient. Internal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from .shard import Shard, fixed_uses, shards_of
from .state_dicts import guard_state_dict, refuse_renamed

T = TypeVar("T")


def declare_shard(module: nn.Module, name: str, shard: Shard) -> None:
    """Record that `module`'s parameter `name` is this rank's shard. Use it by `local_parameter`."""
    module.__dict__.setdefault("_shards", {})[name] = shard
    guard_state_dict(module)


def local_parameter(module: nn.Module, name: str) -> Tensor:
    """Return this rank's shard of a parameter, for a computation on this rank's heads or features.

    The shard gets its true gradient if the ranks' results are then joined, as by a row-parallel
    layer. All TP ranks must use it alike, because backward may all-reduce rows that several of them
    hold.

    A term that goes straight into the loss, such as a penalty, needs `full_parameter` instead. A
    sum over a shard is only this rank's part of that term, and would get 1/tp of its gradient.

    Args:
        module: The module that owns the parameter directly.
        name: The attribute of a sharded parameter, such as one given to `shard_parameter`.
    """
    parameter = module._parameters.get(name)
    if parameter is None:
        refuse_renamed(module)
        parameter = getattr(module, name)
    return module._shards[name].used(parameter)  # type: ignore[index,union-attr]


class FixedUses:
    """Fixes here the place of the all-reduces in the backward of some modules' parameters.

    Rows that several ranks hold are summed where `local_parameter` was called. That must be the
    same place among the collectives on every rank, also on one where a hook delays the matmul.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._uses = {
            id(module._parameters[name]): local_parameter(module, name)
            for outer in modules
            for module in outer.modules()
            for name, shard in shards_of(module).items()
            if shard.shared and name in module._parameters
        }

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in which `local_parameter` gives the tensors that it gave then."""
        token = fixed_uses.set(self._uses)
        try:
            return function(*args)
        finally:
            fixed_uses.reset(token)
