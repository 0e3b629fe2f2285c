"""The one reader of JSON files. Internal."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

_MAX_JSON_BYTES, _MAX_JSON_DEPTH = 2**26, 32


def read_json(path: Path) -> Any:
    """Read a file in any Unicode encoding, with or without a byte order mark."""
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Repair or replace it.") from None


def read_config(path: Path) -> dict[str, Any]:
    """Read a JSON object of options, within the limits on its size."""
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} has over {_MAX_JSON_BYTES >> 20} MiB, so it is no config.")
    values = read_json(path)
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds a {type(values).__name__}, not a JSON object of options.")
    check_depth(values, str(path))
    return values


def check_depth(values: Mapping[str, Any], origin: str) -> None:
    level: list[Any] = [values]
    for _ in range(_MAX_JSON_DEPTH):
        nested = (x.values() if isinstance(x, Mapping) else x for x in level)
        level = [x for x in chain(*nested) if isinstance(x, Mapping | list | tuple)]
    if level:
        raise ValueError(
            f"{origin} is nested more than {_MAX_JSON_DEPTH} deep, so it is no config."
        )


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) is not value and values[name] != value:
            raise ValueError(f"{name!r} is both {brief(values[name])} and {brief(value)}")
    return values
