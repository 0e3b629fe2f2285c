"""Which tensors of a file make up which of a model's.

Any module may have a table `file_names`, from dotted fragments of our keys to those in files:

    "attn.proj_out": "self_attn.o_proj"                # a name
    "layers": ("encoder.layer", "layers")              # spellings: in files, and in live modules
    "mlp.net.0.proj": "mlp.up_proj + mlp.gate_proj"    # several tensors, stacked along dim 0
    "wrapper": ""                                      # nothing
    "": ("vision_model", "")                           # a prefix
    "experts.down": "experts.*.down.weight"            # a tensor for each index along dim 0
    "experts.down": "experts.down.mT"                  # the last two axes may be swapped

A table covers the path from its module down to the next submodule that has one.

Internal.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product

from torch import nn

Table = Mapping[str, str | Sequence[str]]
Stack = tuple[str, ...]  # the keys of the file's tensors that make up one of ours

EACH, TRANSPOSED = "*", ".mT"


def file_keys(model: nn.Module, key: str, available: Container[str] = ()) -> Stack:
    """Return the keys of `model`'s tensor `key` in a file that has the keys `available`.

    If the file lacks it, these are the closest ones, or else those that we write.
    """

    def found(keys: Stack) -> int:
        return sum(literal_key(name) in available for name in keys)

    return max(spellings(model, key), key=found)


def literal_key(name: str, index: int | str = 0) -> str:
    """Return the key that a spelling has in a file. Of a series, it is that of number `index`."""
    words = name.removesuffix(TRANSPOSED).split(".")
    return ".".join(str(index) if word == EACH else word for word in words)


def spellings(model: nn.Module, key: str) -> list[Stack]:
    """Return each way in which a file may hold `model`'s tensor `key`, the usual one first."""
    choices = [each for table, path in _scopes(model, key) for each in _translate(table, path)]
    return [_stack(fragments) for fragments in product(*choices)]


def module_keys(model: nn.Module, key: str) -> Stack:
    """Return the keys of `model`'s tensor `key` in the `state_dict()` of today's original.

    Of several spellings that is the last. A prefix that may be absent stays as we write it.
    """
    choices = (each for table, path in _scopes(model, key) for each in _translate(table, path))
    return _stack(each[0] if "" in each else each[-1] for each in choices)


def _scopes(model: nn.Module, key: str) -> list[tuple[Table, list[str]]]:
    scopes: list[tuple[Table, list[str]]] = [({}, [])]
    module: object = model
    for name in key.split("."):
        if (table := getattr(module, "file_names", None)) is not None:
            scopes.append((table, []))
        scopes[-1][1].append(name)
        module = getattr(module, name, None)
    return scopes


def _translate(table: Table, path: list[str]) -> Iterator[Sequence[str]]:
    """Yield the spellings of each fragment of `path`, taking the longest fragment first."""

    def entry(fragment: str) -> Sequence[str]:
        value = table.get(fragment, fragment)
        return [value] if isinstance(value, str) else value

    yield entry("")
    while path:
        length = next((n for n in range(len(path), 1, -1) if ".".join(path[:n]) in table), 1)
        yield entry(".".join(path[:length]))
        path = path[length:]


def _stack(fragments: Iterable[str]) -> Stack:
    parts = [fragment.split(" + ") for fragment in fragments if fragment]
    return tuple(".".join(names) for names in product(*parts))


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
