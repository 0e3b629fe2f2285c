"""The table from torch's functions to their rules."""

from __future__ import annotations

from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.stock.tensors.tracked import Sharded

Operator = Callable[..., Any]
R = TypeVar("R", bound=Operator)

RULES: dict[Operator, Operator] = {}

_HOMES = {"torch": torch, "Tensor": Tensor, "F": F, "linalg": torch.linalg}


class NoRule(Exception):
    """The rule does not cover this call, which then runs replicated."""


def rule(names: str) -> Callable[[R], R]:
    """Register a rule. It is called with the operator, followed by the operator's arguments.

    Every choice in a rule must follow from what all ranks know, never from a local size. A call
    whose arguments do not fit the rule's signature runs replicated.

    Args:
        names: such as "F.pad" for one function, or "add" for all of that name. A property stands
            for its getter.
    """

    def register(function: R) -> R:
        for name in names.split():
            RULES.update(dict.fromkeys(operators_named(name), function))
        return function

    return register


def operators_named(name: str) -> list[Operator]:
    home, _, name = name.rpartition(".")
    found = [getattr(each, name, None) for each in ([_HOMES[home]] if home else _HOMES.values())]
    getters = [x.__get__ for x in found if isinstance(x, GetSetDescriptorType)]
    return getters + [x for x in found if callable(x)]


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def sharded(x: object) -> Sharded:
    if not isinstance(x, Sharded):
        raise NoRule
    return x


def none_sharded(*values: object) -> bool:
    return not any(isinstance(value, Sharded) for value in values)


def dim_of(x: Tensor, dim: object, extra: int = 0) -> int:
    """Return a dim counted from 0. A bad one is left to torch, whose error all ranks then get."""
    dims = x.ndim + extra
    if not isinstance(dim, int) or not -dims <= dim < dims:
        raise NoRule
    return dim % dims


def dims_of(x: Tensor, dims: object) -> list[int]:
    """Do `dim_of` for one dim or several. None stands for all."""
    if dims is None:
        return list(range(x.ndim))
    listed = dims if isinstance(dims, list | tuple) else [dims]
    require(listed)
    return [dim_of(x, dim) for dim in listed]
