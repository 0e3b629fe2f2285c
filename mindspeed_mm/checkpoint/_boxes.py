"""How boxes of tensors lie in a checkpoint's safetensors files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._files import DTYPE_CODES, Spec, bytes_of, open_safetensors, safetensors_header
from ._folder import write_data_file
from ._held import Box, Held


class Offer(NamedTuple):
    """The boxes of one whole tensor that this rank could write."""

    shape: torch.Size
    boxes: list[Box]

    def snapshot(self) -> Offer:
        """Return a copy in host memory, which training can no longer change."""
        options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        return Offer(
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


class BoxReader:
    """Fills tensors from the boxes that they meet. Other boxes and files are never read."""

    def __init__(self, path: Path, files: Mapping[str, Any]) -> None:
        self._path = path
        self._open: dict[str, Any] = {}
        self._boxes: dict[str, list[tuple[str, tuple[int, ...], list[int]]]] = {}
        for file, record in files.items():
            for key, corner, shape in record["boxes"]:
                self._boxes.setdefault(key, []).append((file, tuple(corner), shape))

    def fill(self, held: Held, key: str, dtype: torch.dtype) -> None:
        """Fill this rank's share of a tensor that was saved under `key` with `dtype`."""
        mine = held.boxes()
        sources = [
            Box(corner, self._read(file, _entry(key, corner), dtype).view(shape))
            for file, corner, shape in (self._boxes[key] if mine else ())
            if any(box.overlap(corner, shape).numel() for box in mine)
        ]
        held.fill(sources)

    def _read(self, file: str, entry: str, dtype: torch.dtype) -> Tensor:
        if file not in self._open:
            self._open[file] = open_safetensors(self._path / file)
        return self._open[file].get_tensor(entry).view(dtype)
