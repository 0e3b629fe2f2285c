"""A model's layers under our names and those of the original model, and the choice among them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from mindspeed_mm.checkpoint.file_keys import module_keys, spellings
from mindspeed_mm.checkpoint.held import Held
from mindspeed_mm.checkpoint.model_state import plain_name
from mindspeed_mm.checkpoint.weights import rows_of_parts
from mindspeed_mm.models.common.linear import ParallelLinear
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.shard import shards_of
from mindspeed_mm.parallel.partition import Span

from .adapters import Adapter, Linear, Options, PartAdapters, attach, local_height


class Part(NamedTuple):
    """What the original model has as one linear layer."""

    name: str  # that of its module today
    aliases: frozenset[str]  # also those of older versions
    rows: Span


@dataclass(frozen=True, eq=False)
class Layer:
    name: str  # as in `named_modules`
    plain: str  # without the names of wrappers
    linear: Linear
    parts: tuple[Part, ...]  # none, if the original has no linear layer here

    @property
    def rows(self) -> Span:
        return Span(0, self.linear.out_features)

    def adapt(self, choice: Choice, parallel: ParallelContext) -> None:
        if None in choice:
            attach(self.linear, Adapter(self.linear, self.rows, choice[None], parallel))
            return
        adapters = {
            index: Adapter(self.linear, part.rows, choice[index], parallel)
            for index, part in enumerate(self.parts)
            if index in choice
        }
        heights = [local_height(self.linear, part.rows) for part in self.parts]
        attach(self.linear, PartAdapters(adapters, heights).train(self.linear.training))


Choice = dict[int | None, Options]  # by the number of a part; None is the whole layer


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside of DDP and `torch.compile`."""
    return [m for name, m in model.named_modules() if not plain_name(model, name)][-1]


def layers_of(model: nn.Module) -> list[Layer]:
    root, layers = unwrapped(model), []
    never_called = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if isinstance(module, ParallelLinear | nn.Linear) and module not in never_called:
            plain = plain_name(model, name)
            layers.append(Layer(name, plain, module, _parts(root, plain, module)))
    return layers


def _parts(root: nn.Module, name: str, linear: Linear) -> tuple[Part, ...]:
    key = f"{name}.weight".lstrip(".")
    current = module_keys(root, key)
    if not all(each.endswith(".weight") for each in current):
        return ()
    rows = [Span(0, linear.out_features)]
    if len(current) > 1:
        rows = list(
            rows_of_parts(key, Held(linear.weight, shards_of(linear)["weight"]), len(current))
        )
    by_part = zip(current, zip(*spellings(root, key), strict=True), rows, strict=True)
    return tuple(
        Part(_owner(own), frozenset(map(_owner, all_keys)), span) for own, all_keys, span in by_part
    )


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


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
            if any(is_target(name, target) for name in (*part.aliases, *_name_if_whole(layer)))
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


def _name_if_whole(layer: Layer) -> list[str]:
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
