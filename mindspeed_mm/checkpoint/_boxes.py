"""How boxes of tensors are stored in a checkpoint's safetensors files.

A box is a rectangular part of a full tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._snapshot import Snapshot
from .folder import write_data_file
from .held import Box, Held
from .safetensors_format import DTYPE_CODES, Spec, bytes_of, safetensors_header

_READ_BYTES = 16 * 2**20  # about what a load holds in host memory at a time


class LocalBoxes(NamedTuple):
    """The boxes of one full tensor that this rank could write."""

    shape: torch.Size
    boxes: list[Box]

    def snapshot(self) -> LocalBoxes:
        """Return a copy in host memory, which training can no longer change."""
        options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        return LocalBoxes(
            self.shape, [Box(at, values.to("cpu", **options)) for at, values in self.boxes]
        )


def write_boxes(file: Path, boxes: Sequence[tuple[str, Box]]) -> dict[str, Any]:
    """Write boxes, each with the key of its tensor, and return the manifest's record."""
    boxes = sorted(boxes, key=lambda pair: -pair[1].values.element_size())
    specs = {_entry(key, box.corner): _spec_of(box.values) for key, box in boxes}
    data = (bytes_of(box.values) for _, box in boxes)
    record = write_data_file(file, chain([safetensors_header(specs)], data))
    return record | {"boxes": [[key, box.corner, box.values.shape] for key, box in boxes]}


def _entry(key: str, corner: Sequence[int]) -> str:
    return f"{key} at {list(corner)}"


def _spec_of(values: Tensor) -> Spec:
    if values.dtype in DTYPE_CODES:
        return Spec(values.dtype, values.shape)
    return Spec(torch.uint8, (*values.shape, values.element_size()))  # complex numbers, for one


class _SavedBox(NamedTuple):
    file: str
    entry: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]


class BoxReader:
    """Fills tensors from the boxes that they meet. Other boxes and files are never read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._boxes: dict[str, list[_SavedBox]] = {}
        for file, record in snapshot.manifest["files"].items():
            for key, corner, shape in record["boxes"]:
                saved = _SavedBox(file, _entry(key, corner), tuple(corner), tuple(shape))
                self._boxes.setdefault(key, []).append(saved)

    @torch.no_grad()
    def fill(self, held: Held, key: str, dtype: torch.dtype) -> None:
        """Fill this rank's shard of a tensor that was saved under `key` with `dtype`."""
        for box in held.boxes():
            for saved in self._boxes[key]:
                if box.overlap(saved.corner, saved.shape).numel():
                    for source in self._rows_that_meet(box, saved, dtype):
                        box.copy_from(source)

    def _rows_that_meet(self, box: Box, saved: _SavedBox, dtype: torch.dtype) -> Iterator[Box]:
        if not saved.shape:
            yield Box((), self._read(saved, 0, (), dtype))
            return
        (top, *other_corner), (height, *row_shape) = saved.corner, saved.shape
        row_bytes = math.prod(row_shape) * dtype.itemsize
        stop = min(top + height, box.corner[0] + len(box.values))
        step = max(1, _READ_BYTES // row_bytes)
        for row in range(max(top, box.corner[0]), stop, step):
            shape = (min(step, stop - row), *row_shape)
            values = self._read(saved, (row - top) * row_bytes, shape, dtype)
            yield Box((row, *other_corner), values)

    def _read(
        self, saved: _SavedBox, offset: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        self._snapshot.read_entry(saved.file, saved.entry, offset, data.numpy().data)
        return data.view(dtype).view(shape)
