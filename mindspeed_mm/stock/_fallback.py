"""Run an operator that has no rule on the gathered tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import pytree, version_of

from .tensors.operands import full, local_part, note_edit
from .tensors.tracked import Sharded, Tracked

# Whether these copy depends on the strides, which a gathered tensor does not keep.
_MAY_COPY = {"contiguous", "reshape", "flatten", "ravel"}


@dataclass
class _Operand:
    """A tracked tensor, and the plain one that the operator gets in its place."""

    tracked: Tracked
    plain: Tensor
    version: int

    @classmethod
    def of(cls, x: Tracked) -> _Operand:
        plain = full(x)
        if plain.is_inference():  # which would not count its edits
            with torch.inference_mode(False):
                plain = plain.clone()
        return cls(x, plain, version_of(plain))

    def keep_edit(self) -> None:
        if version_of(self.plain) == self.version:
            return
        x = self.tracked
        if isinstance(x, Sharded):
            x.local.copy_(local_part(self.plain, x.sharded_dim, x.ownership, x.group.rank))
        elif self.plain is not x.local:
            x.local.copy_(self.plain)
        note_edit(x)

    def track(self, view: Tensor) -> Tracked:
        x = self.tracked
        shares_memory = not isinstance(x, Sharded) and self.plain is x.local
        return Tracked.around(
            view, x.dispatcher, x.aliases if shares_memory else x.aliases.relative()
        )


def run_replicated(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An edit of an operand is written back to its slices, and a view of one stays tracked."""
    operands: dict[int, _Operand] = {}
    is_method = bool(args) and isinstance(args[0], Tracked)
    may_copy = is_method and getattr(func, "__name__", None) in _MAY_COPY

    def plain(x: Tracked) -> Tensor:
        if id(x) not in operands:
            operands[id(x)] = _Operand.of(x)
        return operands[id(x)].plain

    def tracked(result: Tensor) -> Tensor:
        for operand in operands.values():
            if may_copy:
                x = operand.tracked
                return Tracked.around(result, x.dispatcher, x.aliases.relative())
            if result is operand.plain:
                return operand.tracked
            if result.layout == torch.strided and _same_memory(result, operand.plain):
                return operand.track(result)
        return result

    args, kwargs = _map_tensors(plain, (args, kwargs), Tracked)
    result = func(*args, **kwargs)
    for operand in operands.values():
        operand.keep_edit()
    return _map_tensors(tracked, result, Tensor)


def _same_memory(x: Tensor, other: Tensor) -> bool:
    return type(x) is Tensor and x.untyped_storage() is other.untyped_storage()


def _map_tensors(function: Callable[[Any], Tensor], value: Any, kind: type[Tensor]) -> Any:
    """A container without such tensors stays what it is, such as a `torch.Size`."""
    if not any(isinstance(leaf, kind) for leaf in pytree.tree_leaves(value)):
        return value
    return pytree.tree_map_only(kind, function, value)
