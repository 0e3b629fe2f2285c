"""The registered families, ours among them. Internal."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from ._spec import FamilySpec, ModelSpec

# Our packages that have a `FAMILY` in `_spec.py`.
_BUILT_IN = (
    "cogvideox",
    "flux",
    "hunyuan_video",
    "llama",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_vl",
    "qwen_image",
    "siglip",
    "smolvlm",
    "vit",
    "wan",
)


@cache
def _families() -> dict[str, FamilySpec]:
    # Not at import time, because the families import this package as any user's would.
    return {name: import_module(f"{__package__}.{name}._spec").FAMILY for name in _BUILT_IN}


def register_family(family: FamilySpec) -> None:
    """Let `from_pretrained`, `from_config`, `save_pretrained`, the planner and the server take it.

    It holds for this process, so call it where the family is defined, at the top of a module.
    Registering a family of yours again under its name replaces it.
    """
    if not isinstance(family, FamilySpec):
        raise TypeError(f"Pass a FamilySpec(name, [ModelSpec(...)]), not {family!r}.")
    if family.name in _BUILT_IN:
        raise ValueError(f"{family.name!r} is one of our families. Give yours another name.")
    others = [each for each in _families().values() if each.name != family.name]
    owners = {spec.name: each.name for each in others for spec in each.models}
    for spec in family.models:
        if spec.name in owners:
            raise ValueError(
                f"The family {owners[spec.name]!r} has an architecture {spec.name} already. Rename "
                "your class, or leave it unregistered and pass it as architecture=."
            )
        owners[spec.name] = family.name
    _families()[family.name] = family


def architectures() -> dict[str, ModelSpec]:
    """Return the spec of every registered architecture, by its name."""
    return {spec.name: spec for family in _families().values() for spec in family.models}


def spec_of(cls: type) -> ModelSpec | None:
    """Return the spec of a class, or of its nearest base that has one. FSDP makes subclasses."""
    by_class = {spec.model_class: spec for spec in architectures().values()}
    return next((by_class[base] for base in cls.__mro__ if base in by_class), None)


def spec_for(values: Mapping[str, Any], architecture: str | None) -> ModelSpec:
    """Return the spec of `architecture`, or else of the one that a config's `values` name."""
    known = architectures()
    name = architecture or _architecture_in(values, known)
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"The architecture {name!r} is not implemented. These are: {', '.join(sorted(known))}. "
            "If one of them fits, pass it as architecture=. If it is your own, import the module "
            "that calls register_family, on a command line with --import."
        )
    return known[name]


def _architecture_in(values: Mapping[str, Any], known: Mapping[str, ModelSpec]) -> Any:
    if named := values.get("_class_name") or values.get("architectures"):
        return named[0] if isinstance(named, list | tuple) else named
    if "model_type" not in values:
        raise ValueError(
            "The config has no 'architectures', '_class_name' or 'model_type', so it does not say "
            f"what to build. Pass architecture=, one of {', '.join(sorted(known))}."
        )
    kind = str(values["model_type"])
    return next((name for name, spec in known.items() if spec.model_type == kind), kind)
