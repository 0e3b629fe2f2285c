"""The protocol's tensors: what a model accepts, and their encodings as bytes and as values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor, triton_to_np_dtype

from ._errors import RequestError

Array = NDArray[Any]
Arrays = dict[str, Array]

_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATATYPES = ("BOOL", *_INTEGERS, "FP16", "BF16", "FP32", "FP64", "BYTES")
_VALUE_TYPES: dict[str, set[type]] = {"BYTES": {str, bytes}, "BOOL": {bool}}
_VALUE_TYPES |= {name: {int} for name in _INTEGERS}
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model.

    Args:
        datatype: the protocol's name, such as "FP32" or "INT64".
        shape: without the batch axis. An axis is a size, a `range` of sizes, or -1 for any.
        optional: whether a request may leave this input out. The model then gets None.
        trial_value: what the input is filled with when the server tries the model out, at its
            start. Each axis then has its least size.
    """

    datatype: str
    shape: Sequence[int | range]
    optional: bool = False
    trial_value: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.datatype not in DATATYPES:
            raise ValueError(f"datatype={self.datatype!r} must be one of {', '.join(DATATYPES)}.")
        for axis in self.shape:
            is_range = isinstance(axis, range) and 0 <= axis.start < axis.stop and axis.step > 0
            if not (is_range or (type(axis) is int and axis >= -1)):
                raise ValueError(
                    f"The axis {axis!r} of shape={list(self.shape)} must be a size, a rising "
                    "range of sizes, or -1."
                )


def dims_of(spec: TensorSpec) -> list[int]:
    return [-1 if isinstance(axis, range) else axis for axis in spec.shape]


def fits(shape: Sequence[int], axes: Sequence[int | range]) -> bool:
    return len(shape) == len(axes) and all(
        size in axis if isinstance(axis, range) else (size > 0 if axis == -1 else size == axis)
        for size, axis in zip(shape, axes, strict=True)
    )


def describe_axes(axes: Sequence[int | range]) -> str:
    def describe(axis: int | range) -> str:
        if not isinstance(axis, range):
            return "1 or more" if axis == -1 else str(axis)
        return f"{axis[0]} to {axis[-1]}" + (f" in steps of {axis.step}" if axis.step > 1 else "")

    return f"[{', '.join(map(describe, axes))}]"


def datatype_of(array: Array) -> str:
    return np_to_triton_dtype(array.dtype)


def dtype_of(datatype: str) -> np.dtype:
    return np.dtype(triton_to_np_dtype(datatype))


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
    if datatype in _INTEGERS and values.size:
        overflows = values.min() < np.iinfo(dtype).min or values.max() > np.iinfo(dtype).max
    else:
        values = values.astype(np.float64)
        with np.errstate(over="ignore"):
            overflows = (np.isinf(values.astype(dtype)) != np.isinf(values)).any()
    if overflows:
        raise ValueError("a value is out of its range")
    return values.astype(dtype)
