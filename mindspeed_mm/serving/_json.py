"""Read a client's JSON within the server's limits."""

from __future__ import annotations

import json
from typing import Any

from ._errors import RequestError
from ._limits import Limits

_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "a bool"}
_NESTING = {dict, list}
_REQUIRED: Any = object()


def parse_json(text: bytes, what: str, limits: Limits) -> Any:
    try:
        value = json.loads(text)
        if not _is_deeper(value, limits.max_json_depth):
            return value
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None
    except RecursionError:
        pass
    raise RequestError(f"The JSON is nested deeper than max_json_depth={limits.max_json_depth}.")


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value] if type(value) in _NESTING else []
    while level and depth:
        contents = (node.values() if type(node) is dict else node for node in level)
        # Most lists are a tensor's numbers, which this passes over at C's speed.
        nested = (each for each in contents if not _NESTING.isdisjoint(map(type, each)))
        level, depth = [x for each in nested for x in each if type(x) in _NESTING], depth - 1
    return bool(level)


def typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise RequestError(f"{what} must be {_KINDS[kind]}.")
    return value


def take(owner: dict[str, Any], key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """Remove a field and return it. Null counts as absent."""
    value = owner.pop(key, None)
    if value is None and default is not _REQUIRED:
        return default
    return typed(value, kind, f"The field {key!r}")
