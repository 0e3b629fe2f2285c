"""Match the patterns that users give as `targets` against a model's layers."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from mindspeed_mm.models.common.linear import ParallelLinear

from ._layers import Layer


def select(layers: Sequence[Layer], targets: Iterable[str]) -> dict[Layer, list[int | None]]:
    """Return the layers that the targets name, in the model's order, each with its parts.

    A target that ends a name of our parallel layers means those. Any other means the original's.
    """
    chosen: dict[Layer, set[int | None]] = {}
    for target in targets:
        found: list[tuple[Layer, int | None]] = [
            (layer, None)
            for layer in layers
            if isinstance(layer.linear, ParallelLinear) and is_target(layer.name, target)
        ]
        found = found or [
            (layer, index if len(layer.parts) > 1 else None)
            for layer in layers
            for index, part in enumerate(layer.parts)
            if any(is_target(name, target) for name in (*part.aliases, *_name_if_unfused(layer)))
            or (target == "all-linear" and not is_target(part.name, "lm_head"))
        ]
        if not found:
            names = [
                name for layer in layers for name in (layer.name, *(p.name for p in layer.parts))
            ]
            raise no_match("linear layer", f"the target {target!r}", target, names)
        for layer, part_number in found:
            chosen.setdefault(layer, set()).add(part_number)
    return {
        layer: [None] if None in chosen[layer] else [*chosen[layer]]
        for layer in layers
        if layer in chosen
    }


def _name_if_unfused(layer: Layer) -> list[str]:
    return [layer.name] if len(layer.parts) == 1 else []


def is_target(name: str, target: str) -> bool:
    return bool(target) and fnmatchcase(f".{name}", f"*.{target}")


def no_match(kind: str, what: str, target: str, names: Iterable[str]) -> ValueError:
    length = target.count(".") + 1
    ends = sorted({_end(name, length) for name in names})
    nearest = difflib.get_close_matches(target, ends, cutoff=0)
    hint = f"The nearest names are {', '.join(map(repr, nearest))}." if ends else "There is none."
    return ValueError(f"No {kind} matches {what}. {hint}")


def _end(name: str, length: int) -> str:
    """Return the last words of a name, and one more where the first would be a bare number."""
    words = name.split(".")
    return ".".join(words[-length - words[-length:][0].isdigit() :])


def pattern_value(patterns: Mapping[str, float], layer: Layer, part: int | None) -> float | None:
    """Return the value of the first pattern that ends one of the names of a layer or a part."""
    parts = layer.parts if part is None else layer.parts[part : part + 1]
    names = [layer.name, *(parts[0].aliases if len(parts) == 1 else ())]
    matching = (v for pattern, v in patterns.items() if any(is_target(n, pattern) for n in names))
    return next(matching, None)
