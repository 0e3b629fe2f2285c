"""Short summaries of a call's inputs, by which ranks tell whether they hold the same.

The host computes them, so they are the same on any device and launch no kernel of their own.

Internal.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends.block_sparse.captures import Captures
from mindspeed_mm.backends.block_sparse.table import table_of
from mindspeed_mm.backends.host import is_readable

# Floats differ in their last bits where each rank has run an encoder of its own. These are
# fractions of a tensor's norm. That of float32 allows for matmuls in TF32.
_TOLERANCES = {torch.float64: 2.0**-26, torch.float32: 2.0**-10, torch.float16: 2.0**-7}
_COARSEST_TOLERANCE = 2.0**-5
_MOST_FLOATS, _MOST_INTEGERS = 2**22, 2**24
_MOST_SHOWN = 8
_SUMS, _COLUMNS = 3, 1021


class Checksum(NamedTuple):
    """What is known of a value: `text` exactly, and its floats up to rounding.

    Each entry of `sums` is a tolerance, followed by randomly weighted sums of one float tensor.
    """

    text: str
    sums: Sequence[Sequence[float]] = ()

    def matches(self, other: Checksum) -> bool:
        if self.text != other.text or len(self.sums) != len(other.sums):
            return False
        return all(
            abs(a - b) <= max(mine[0], theirs[0])
            for mine, theirs in zip(self.sums, other.sums, strict=True)
            for a, b in zip(mine[1:], theirs[1:], strict=True)
        )

    def shortened(self) -> Checksum:
        return Checksum(_crc(self.text.encode()), self.sums)

    def __str__(self) -> str:
        sums = ", ".join(f"{entry[1]:.6g}" for entry in self.sums)
        return f"{self.text} with checksum {sums}" if sums else self.text


def checksum(value: Any, read: bool) -> Checksum:
    """Summarise tensors, scalars and containers of them. Other objects count by their class.

    Args:
        read: whether to look at the elements of tensors, which waits for the device.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Tensor):
        return _of_tensor(value.detach(), read)
    if isinstance(value, BlockMask):
        return _of_block_mask(value, read)
    if isinstance(value, Mapping):
        keys = sorted(value, key=str)
        return _joined("{}", [f"{key}: " for key in keys], [value[key] for key in keys], read)
    if isinstance(value, list | tuple | range):
        return _joined("[]", [""] * len(value), value, read)
    is_scalar = value is None or isinstance(value, int | float | str | Enum | torch.dtype)
    return Checksum(repr(value) if is_scalar else f"a {type(value).__name__}")


def _joined(brackets: str, labels: list[str], values: Sequence[Any], read: bool) -> Checksum:
    parts = [checksum(value, read) for value in values]
    texts = [label + part.text for label, part in zip(labels, parts, strict=True)]
    if len(texts) > _MOST_SHOWN:
        texts = [f"{len(texts)} items with checksum {_crc(repr(texts).encode())}"]
    return Checksum(", ".join(texts).join(brackets), [s for part in parts for s in part.sums])


def _of_block_mask(mask: BlockMask, read: bool) -> Checksum:
    form = f"a BlockMask of {list(mask.shape)}"
    if not read or mask.kv_indices.dim() != 4:
        return Checksum(form)
    table = table_of(mask)
    captured = checksum(Captures(mask.mask_mod, table).values, read)
    text = f"{form} with checksum {table.checksum:08x}, which reads {captured.text}"
    return Checksum(text, captured.sums)


def _of_tensor(x: Tensor, read: bool) -> Checksum:
    form = f"{list(x.shape)} {x.dtype}"
    if not (read and x.numel() and x.layout == torch.strided and is_readable(x)):
        return Checksum(form)
    x = _thinned(x).cpu()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    if x.is_floating_point():
        return _of_floats(form, x)
    if x.numel() <= _MOST_SHOWN:
        return Checksum(f"{form} holding {x.tolist()}")
    return Checksum(f"{form} with checksum {_crc(x.numpy().tobytes())}")


def _thinned(x: Tensor) -> Tensor:
    """Return a view of few enough elements, with every second one along the longest axes."""
    while x.numel() > (_MOST_FLOATS if x.is_floating_point() else _MOST_INTEGERS):
        longest = x.shape.index(max(x.shape))
        x = x[(slice(None),) * longest + (slice(None, None, 2),)]
    return x


def _of_floats(form: str, x: Tensor) -> Checksum:
    values = (x if x.element_size() > 2 else x.float()).numpy().astype(np.float64).ravel()
    # The infinities and lowest numbers of a mask would drown all else, so they count exactly.
    extreme = ~(np.abs(values) < min(torch.finfo(x.dtype).max / 2, 1e30))
    if extreme.any():
        kinds = np.nan_to_num(np.sign(values[extreme])).astype(np.int8)
        form += f" with infinities at {_crc(extreme.tobytes() + kinds.tobytes())}"
        values[extreme] = 0
    tolerance = _TOLERANCES.get(x.dtype, _COARSEST_TOLERANCE) * np.linalg.norm(values)
    sums = (float(f"{total:.10g}") for total in _weighted_sums(values))
    return Checksum(form, [[float(f"{tolerance:.2g}"), *sums]])


def _weighted_sums(values: NDArray[np.float64]) -> Iterator[float]:
    """Give each element a normal weight of its row times one of its column, so order counts."""
    rows = np.pad(values, (0, -len(values) % _COLUMNS)).reshape(-1, _COLUMNS)
    weights = np.random.RandomState(0)  # whose stream no version of numpy changes
    for _ in range(_SUMS):
        yield float(weights.standard_normal(len(rows)) @ rows @ weights.standard_normal(_COLUMNS))


def _crc(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"
