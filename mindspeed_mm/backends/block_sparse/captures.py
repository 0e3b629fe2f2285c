"""The values that a `mask_mod` takes from around it. Internal."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from mindspeed_mm.backends.reads import Reads

from .table import MaskMod


class Captures:
    """A function's captured tensors and numbers as they are now, for a check in backward."""

    def __init__(self, mask_mod: MaskMod) -> None:
        self._mask_mod, self._values = mask_mod, list(_captured(mask_mod, set()))
        self.tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._reads = Reads()
        self._reads.add(*self.tensors)

    def check_unchanged(self) -> None:
        self._reads.check_unchanged()
        if list(map(_identity, _captured(self._mask_mod, set()))) != [
            *map(_identity, self._values)
        ]:
            raise RuntimeError(
                "A variable that the block mask's mask_mod reads has been assigned anew since the "
                "forward pass, as in a loop, but backward calls the mask_mod again. Define each "
                "mask_mod inside a function that takes such values as arguments."
            )


def _identity(value: Any) -> Any:
    return ("tensor", id(value)) if isinstance(value, Tensor) else repr(value)


def _captured(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, Tensor | int | float):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for member in _members(value):
            yield from _captured(member, seen)


def _members(value: Any) -> list[Any]:
    """Look into functions and plain containers. Any other object might be a whole model."""
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*variables.nonlocals.values(), *variables.globals.values(), *defaults]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []
