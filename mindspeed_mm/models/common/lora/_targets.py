"""Match the patterns that users give as `targets` against a model's layers."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from mindspeed_mm.models.common.linear import ParallelLinear

from ._layers import Layer, Stack


def select(layers: Sequence[Layer], targets: Iterable[str]) -> dict[Layer, list[int | None]]:
    """Return the layers that the targets name, in the model's order, each with its parts.

    A target that ends a name of our parallel layers means those. Any other means the original's.
    Experts answer to both sets of names, since `down_proj` is in both.
    """
    chosen: dict[Layer, set[int | None]] = {}
    stacks = [layer for layer in layers if isinstance(layer, Stack)]
    linears = [layer for layer in layers if not isinstance(layer, Stack)]
    # PEFT counts experts and routers as linear layers only where older models had them as such.
    were_linear = any(stack.is_linear_in_files for stack in stacks)
    for target in targets:
        found: list[tuple[Layer, int | None]] = [
            (layer, None)
            for layer in linears
            if isinstance(layer.module, ParallelLinear) and is_target(layer.name, target)
        ]
        # A wildcard that has found experts needs no routers, as it needs none beside dense layers.
        is_ours = target.endswith("*") and any(is_target(each.name, target) for each in stacks)
        if not found and not is_ours:
            found = [(layer, part) for layer in linears for part in _parts_named(layer, target)]
        found += [(stack, part) for stack in stacks for part in _parts_of_stack(stack, target)]
        if target == "all-linear" and not were_linear:
            found = [(layer, part) for layer, part in found if not layer.parameters]
        if not found:
            names = [
                name for layer in layers for name in (layer.name, *(p.name for p in layer.parts))
            ]
            raise no_match("linear layer", f"the target {target!r}", target, names)
        for layer, part_number in found:
            chosen.setdefault(layer, set()).add(part_number)
    for stack in stacks:
        _require_whole(stack, chosen.get(stack, {None}), linears)
    return {
        layer: [None] if None in chosen[layer] else [*chosen[layer]]
        for layer in layers
        if layer in chosen
    }


def _parts_named(layer: Layer, target: str) -> list[int | None]:
    own = (layer.name, *layer.parameters) if len(layer.parts) == 1 else ()
    return [
        index if len(layer.parts) > 1 else None
        for index, part in enumerate(layer.parts)
        if any(is_target(name, target) for name in (*part.aliases, *own))
        or (target == "all-linear" and not is_target(part.name, "lm_head"))
    ]


def _parts_of_stack(stack: Stack, target: str) -> list[int | None]:
    if any(is_target(name, target) for name in (stack.name, *stack.parameters)):
        return [None]
    return _parts_named(stack, target)


def _require_whole(stack: Stack, parts: set[int | None], linears: Sequence[Layer]) -> None:
    if None not in parts and len(parts) < len(stack.parts):
        names = [part.name.rpartition(".")[2] for part in stack.parts]
        named = next(name for index, name in enumerate(names) if index in parts)
        dense = (p.name for layer in linears for p in layer.parts if is_target(p.name, named))
        longer = _end(next(dense, f"mlp.{named}"), 2)
        raise ValueError(
            f"The targets name only {named} of {stack.name}, but the experts' "
            f"{' and '.join(names)} are one weight with one adapter, as in PEFT. Name both. To "
            f"leave the experts out, give a longer name, such as {longer!r}."
        )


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
    names = [layer.name, *layer.parameters, *(parts[0].aliases if len(parts) == 1 else ())]
    matching = (v for pattern, v in patterns.items() if any(is_target(n, pattern) for n in names))
    return next(matching, None)
