"""The protocol's two encodings of a tensor: raw bytes, or a list of values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tritonclient.utils import serialize_byte_tensor

from ._errors import RequestError
from ._tensors import INTEGERS, Array, datatype_of, dtype_of

_VALUE_TYPES: dict[str, set[type]] = {"BYTES": {str, bytes}, "BOOL": {bool}}
_VALUE_TYPES |= {name: {int} for name in INTEGERS}
_LENGTH_BYTES = 4


def to_bytes(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return serialize_byte_tensor(array).item() if array.size else b""


def to_values(array: Array) -> list[Any]:
    if array.dtype == object:
        return [each.decode() for each in array.flat]
    return (array.astype(np.float32) if datatype_of(array) == "BF16" else array).ravel().tolist()


def from_bytes(name: str, datatype: str, shape: Sequence[int], data: memoryview) -> Array:
    count, dtype = math.prod(shape), dtype_of(datatype)
    if datatype == "BYTES":
        return np.array(_split_strings(name, count, data), object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            f"The input {name!r} has {len(data)} bytes, but {datatype} of the shape {list(shape)} "
            f"takes {count * dtype.itemsize}."
        )
    if datatype == "BOOL":  # torch assumes that a bool's byte is 0 or 1
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _split_strings(name: str, count: int, data: memoryview) -> list[bytes]:
    """Stop after `count` strings. tritonclient's decoder would make one of every 4 zero bytes."""
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(bytes(data[start:end]))
    if (len(strings), end) != (count, len(data)):
        raise RequestError(
            f"The {len(data)} bytes of the input {name!r} are not {count} string(s), each behind "
            "its length in 4 bytes."
        )
    return strings


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[Any]) -> Array:
    """Read a flat or a nested list. A value that the datatype cannot hold is refused."""
    count = math.prod(shape)
    try:
        if len(values) > max(count, *shape, 0):
            raise ValueError(f"it has {len(values)} values")
        array = np.array(list(values), object)
        if array.shape not in ((count,), tuple(shape)):
            raise ValueError(f"its values have the shape {list(array.shape)}")
        return _convert(array.ravel(), datatype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise RequestError(
            f"The input {name!r} is not {datatype} of the shape {list(shape)}: {error}."
        ) from None


def _convert(values: Array, datatype: str) -> Array:
    if strangers := set(map(type, values)) - _VALUE_TYPES.get(datatype, {int, float}):
        raise ValueError(f"it holds a value of the type {strangers.pop().__name__}")
    dtype = dtype_of(datatype)
    if datatype == "BYTES":
        return np.array([v if isinstance(v, bytes) else v.encode() for v in values], object)
    if datatype in INTEGERS and values.size:
        overflows = values.min() < np.iinfo(dtype).min or values.max() > np.iinfo(dtype).max
    else:
        values = values.astype(np.float64)
        with np.errstate(over="ignore"):
            overflows = (np.isinf(values.astype(dtype)) != np.isinf(values)).any()
    if overflows:
        raise ValueError("a value is out of its range")
    return values.astype(dtype)
