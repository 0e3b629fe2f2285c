"""Visit the tensors in a nested value, each with its name. Internal."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from mindspeed_mm.backends.torch_internals import pytree


def map_tensors(
    function: Callable[[str, Tensor], Any], value: Any, name: str, *, objects: bool = False
) -> Any:
    """Apply `function(name, tensor)` in nested tuples, lists and dicts: "output[0]".

    Args:
        objects: whether to look into dataclasses and mappings that torch does not know, too.
    """

    def visit(path: pytree.KeyPath, leaf: Any) -> Any:
        here = name + pytree.keystr(path)
        if isinstance(leaf, Tensor):
            return function(here, leaf)
        if _has_no_keys(leaf):
            members, spec = pytree.tree_flatten(leaf)
            mapped = map_tensors(function, members, here, objects=objects)
            return pytree.tree_unflatten(mapped, spec)
        return _map_members(function, leaf, here) if objects else leaf

    return pytree.tree_map_with_path(visit, value, is_leaf=_has_no_keys)


def _has_no_keys(value: object) -> bool:
    """Say whether torch can open this, but not name its members, as with diffusers' outputs."""
    node = pytree.SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None


def _map_members(function: Callable[[str, Tensor], Any], value: Any, name: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if not named_tensors(members, "", objects=True):
            return value
        result = copy.copy(value)
        for key, member in members.items():
            mapped = map_tensors(function, member, f"{name}.{key}", objects=True)
            object.__setattr__(result, key, mapped)  # it may be frozen
        return result
    if isinstance(value, Mapping) and named_tensors(dict(value), "", objects=True):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        mapping.update(map_tensors(function, dict(value), name, objects=True))
        return mapping
    return value


def named_tensors(value: object, name: str, *, objects: bool = False) -> dict[str, Tensor]:
    """Return the tensors that `map_tensors` visits, by their names."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, value, name, objects=objects)
    return found
