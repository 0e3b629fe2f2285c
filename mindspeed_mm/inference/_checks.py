"""Checks on single values, which name the value that they refuse."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name}={value!r} must be True or False.")
    return bool(value)


def integer(name: str, value: Any, least: float = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{name}={value!r} must be an integer{bound}.")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most):
        raise ValueError(f"{name}={value!r} must be a finite number from {least} to {most}.")
    return float(value)


def listed(name: str, values: Any) -> list[Any]:
    """Return the items of a list, tuple, array or tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, but is {values!r:.80}.")
    return list(values)


def token_ids(name: str, values: Any, vocab_size: int) -> tuple[int, ...]:
    ids = listed(name, values)
    for token in ids:
        whole = isinstance(token, Integral) and not isinstance(token, bool)
        if not (whole and 0 <= token < vocab_size):
            raise ValueError(
                f"{name} holds the id {token!r:.80}, which is outside the vocabulary. "
                f"Ids are integers from 0 to {vocab_size - 1}."
            )
    return tuple(map(int, ids))
