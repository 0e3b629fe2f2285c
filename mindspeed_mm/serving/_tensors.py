"""Describe tensors in the protocol's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

Array = NDArray[Any]
Arrays = dict[str, Array]

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATATYPES = ("BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64", "BYTES")


@dataclass(frozen=True)
class TensorSpec:
    """The description of an input or an output of a served model.

    Args:
        datatype: the protocol's name: "BOOL", "INT8" to "INT64", "UINT8" to "UINT64", "FP16",
            "BF16", "FP32", "FP64" or "BYTES".
        shape: the shape without the batch dim. Each entry is a size, a `range` of sizes, or -1 for
            any.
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
