"""Nested values as JSON documents that point to tensors, so that nothing needs pickle.

In a document, None, numbers, strings and lists stand for themselves. Everything else is an object
with a "type". A sharded tensor is stored under its place in the document. Any other
tensor, and the document itself, is stored under a hash of its content: once if all ranks agree on
it, and otherwise once per value.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded
from mindspeed_mm.random import RandomState, RandomStates

from ._boxes import BoxReader, LocalBoxes
from .held import Held
from .model_state import ModelState
from .safetensors_format import bytes_of

Node = Any

_SEQUENCES = {kind.__name__: kind for kind in (tuple, torch.Size, set, frozenset)}
_MAPPINGS: dict[str, Callable[[dict], Any]] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "RandomStates": RandomStates,
    "RandomState": lambda fields: RandomState(**fields),
}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "bytes": bytes.fromhex,
    "complex": complex,
    "dtype": _DTYPES.__getitem__,
    "Path": Path,
}


class ShardedLike(NamedTuple):
    """A tensor that is sharded like the model's tensor `name`, in any layout."""

    name: str
    held: Held


class ValueWriter:
    """Turns values into documents, and collects the tensors that those point to."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        self.boxes_by_key: dict[str, LocalBoxes] = {}

    def store(self, document: Node) -> Node:
        """LocalBoxes a document for writing, and return the short node that points to it."""
        text = bytearray(json.dumps(document).encode())
        return self._by_content(torch.frombuffer(text, dtype=torch.uint8))

    def encode(self, value: Any, place: str) -> Node:
        """Return the node of `value`. `place` is how a user would write it: extra['a'][0]."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return self._by_content(_checked(value, place))
        if isinstance(value, ShardedLike):
            return self._like(value, place)
        if isinstance(value, nn.Module):
            return self.module(ModelState(value), place)
        if isinstance(value, Mapping):
            return self._mapping(value, place)
        if kind is RandomState:
            return self._mapping(vars(value), place) | {"type": "RandomState"}
        if kind in (list, deque, *_SEQUENCES.values()):
            return self._sequence(value, place)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            tensor = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            name = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
            return self._by_content(tensor) | {"type": name}
        if kind in (bytes, complex, torch.dtype) or isinstance(value, Path):
            text = value.hex() if kind is bytes else str(value)
            return {"type": "Path" if isinstance(value, Path) else kind.__name__, "text": text}
        if hasattr(value, "state_dict") and not isinstance(value, torch.optim.Optimizer | type):
            return self.encode(value.state_dict(), place)
        raise TypeError(
            f"{place} is a {kind.__name__}, which only pickle could store. Use numbers, strings, "
            "tensors, arrays, and lists, tuples, sets and dicts of them, or an object that has a "
            "state_dict(). Pass optimizers as `optimizer`."
        )

    def module(self, state: ModelState, place: str) -> Node:
        state.require_values()
        nodes = {name: self.encode(v, f"{place}[{name!r}]") for name, v in state.others.items()}
        for held, names in state.aliases().items():
            if held.is_sharded or isinstance(held.tensor, nn.Parameter):
                node = self._like(ShardedLike(names[0], held), f"{place}[{names[0]!r}]")
            else:  # running statistics, for one, may differ between ranks
                node = self._by_content(held.tensor) | {"like": names[0]}
            nodes.update(dict.fromkeys(names, node))
        return {"type": "dict", "items": list(nodes.items())}

    def _mapping(self, mapping: Mapping, place: str) -> Node:
        items = [
            [self.encode(key, place), self.encode(self._named(key, value), f"{place}[{key!r}]")]
            for key, value in mapping.items()
        ]
        name = type(mapping).__name__
        return {"type": name if name in _MAPPINGS else "dict", "items": items}

    def _named(self, key: Any, value: Any) -> Any:
        """A tensor is sharded like the model's tensor that has its name and its local shape."""
        if not (isinstance(key, str) and isinstance(value, Tensor)):
            return value
        for name in (key, key.removeprefix("module.").replace("_orig_mod.", "")):
            held = self.model.tensors.get(name)
            if held is not None and held.tensor.shape == value.shape:
                return ShardedLike(name, held.like(value))
        return value

    def _sequence(self, values: Any, place: str) -> Node:
        items = [self.encode(value, f"{place}[{i}]") for i, value in enumerate(values)]
        if isinstance(values, set | frozenset):
            items.sort(key=json.dumps)  # their order differs from process to process
        if isinstance(values, deque):
            return {"type": "deque", "items": items, "maxlen": values.maxlen}
        return (
            items if isinstance(values, list) else {"type": type(values).__name__, "items": items}
        )

    def _like(self, like: ShardedLike, place: str) -> Node:
        _require_dense(like.held.tensor, place)
        return self._add_boxes(like.held, place) | {"like": like.name}

    def _by_content(self, tensor: Tensor) -> Node:
        digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
        return self._add_boxes(Held(tensor), digest.hexdigest()[:32])

    def _add_boxes(self, held: Held, key: str) -> Node:
        self.boxes_by_key[key] = LocalBoxes(held.shape, held.boxes(owned=True))
        return {"type": "tensor", "key": key, "dtype": str(held.tensor.dtype), "shape": held.shape}


def _checked(tensor: Tensor, place: str) -> Tensor:
    _require_dense(tensor, place)
    if is_fully_sharded(tensor):
        raise ValueError(
            f"{place} is a DTensor that is not shaped like a parameter of the same name, so it "
            "could not be resharded. Pass the module that owns it, or its full_tensor()."
        )
    return tensor


def _require_dense(tensor: Tensor, place: str) -> None:
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        raise ValueError(
            f"{place} is a sparse, nested, quantized or meta tensor. Pass a dense one."
        )


class ValueReader:
    """Turns documents back into values."""

    def __init__(self, reader: BoxReader, model: ModelState) -> None:
        self.model = model
        self._reader = reader

    def document(self, pointer: Node) -> Node:
        return json.loads(bytes(bytes_of(self._tensor(pointer))))

    def decode(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.decode(k): self.decode(v) for k, v in node["items"]})
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(node["items"]))
        if kind == "deque":
            return deque(self.decode(node["items"]), node["maxlen"])
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](node["text"])
        tensor = self._tensor(node)
        if kind == "tensor":
            return tensor
        return tensor.numpy() if kind == "ndarray" else tensor.numpy()[()]

    def fill(self, held: Held, node: Node) -> None:
        self._reader.fill(held, node["key"], _DTYPES[node["dtype"]])

    def _tensor(self, node: Node) -> Tensor:
        """Return this rank's shard if the node is sharded like a tensor of the model, else all."""
        dtype, model = _DTYPES[node["dtype"]], self.model.tensors.get(node.get("like"))
        if model is not None and list(model.shape) == node["shape"]:
            held = model.like(torch.empty_like(model.tensor, dtype=dtype))
        else:
            held = Held(torch.empty(node["shape"], dtype=dtype, device="cpu"))
        self.fill(held, node)
        return held.tensor


def entries(node: Node) -> dict[Any, Node]:
    """Return the nodes of a mapping's values, by those of its keys that are strings."""
    if not isinstance(node, dict) or node["type"] not in _MAPPINGS:
        return {}
    return {key: value for key, value in node["items"] if isinstance(key, str)}


def unsharded_tensors(node: Node, place: str) -> Iterator[tuple[str, Node]]:
    """Yield the tensors, scalars apart, that are not known to be sharded like one of a module."""
    if isinstance(node, list):
        node = {"type": "list", "items": node}
    if not isinstance(node, dict):
        return
    if node["type"] == "tensor" and node["shape"] and "like" not in node:
        yield place, node
    items = node.get("items", ())
    for key, item in items if node["type"] in _MAPPINGS else enumerate(items):
        yield from unsharded_tensors(item, f"{place}[{key!r}]")
