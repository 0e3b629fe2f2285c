"""Shrink a config to one block of each kind, which is all that a trace needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from mindspeed_mm.models import ModelSpec


def shallow(spec: ModelSpec, config: Any) -> tuple[Any, Sequence[int] | None]:
    """Return the smaller config, and how many blocks each of its own stands for, if not one."""
    if spec.block_kinds is None:
        return config, None
    if callable(spec.block_kinds):
        return spec.block_kinds(config)
    depths = {name: attrgetter(name)(config) for name in spec.block_kinds}
    for name, depth in depths.items():
        config = _replaced(config, name, min(depth, 1))
    return config, [depth for depth in depths.values() if depth]


def _replaced(config: Any, name: str, value: Any) -> Any:
    section, _, rest = name.partition(".")
    new = _replaced(getattr(config, section), rest, value) if rest else value
    return replace(config, **{section: new})
