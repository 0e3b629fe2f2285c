"""The host's copy of which blocks a `BlockMask` lists, so that a stack of layers reads it once.

Internal.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_mm.backends.torch_internals import version_of
from mindspeed_mm.backends.transfer import to_device

T = TypeVar("T")

HIDDEN, PARTIAL, FULL = range(3)

Kinds = NDArray[np.uint8]  # [b or 1, h or 1, query blocks, key blocks]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # sample, head, query, key: visible


class BlockTable:
    """The kind of each block of one mask. What is derived from it lives as long as it does."""

    def __init__(
        self,
        kinds: Kinds,
        block_size: tuple[int, int],
        lengths: tuple[int, int],
        device: torch.device,
    ) -> None:
        for dim in (0, 1):  # one plan then serves all samples, or all heads
            if kinds.shape[dim] > 1 and (kinds == (first := kinds.take([0], dim))).all():
                kinds = first
        self.kinds, self.block_size, self.lengths, self.device = kinds, block_size, lengths, device
        self.variants: dict[Hashable, Any] = {}  # see `variants.py`
        self._results: dict[Hashable, Any] = {}

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.kinds.tobytes())

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def on_device(self, values: Any) -> Tensor:
        """Return numbers of the host as a tensor beside the mask, without waiting."""
        with torch.inference_mode(False):  # training may reuse what generation built
            return to_device([torch.from_numpy(np.array(values, order="C"))], self.device)[0]


class BlockLists(NamedTuple):
    """A table, and the tensors in which a `BlockMask` holds the same."""

    table: BlockTable
    tensors: list[Tensor]

    @classmethod
    def of(cls, table: BlockTable) -> BlockLists:
        tensors = []
        for kinds in (table.kinds, table.kinds.swapaxes(2, 3)):  # backward goes by key blocks
            for kind in (PARTIAL, FULL):
                counts = (kinds == kind).sum(3, dtype=np.int32)
                indices = np.argsort(kinds != kind, axis=3, kind="stable").astype(np.int32)
                tensors += [table.on_device(counts), table.on_device(indices)]
        return cls(table, tensors)

    def with_mod(self, mask_mod: MaskMod) -> BlockMask:
        table: BlockTable = self.table
        arguments: list[Any] = [table.lengths, *self.tensors, table.block_size, mask_mod]
        mask = BlockMask(*arguments)
        _tables[mask.kv_indices] = _state_of(mask), table
        return mask


# By a tensor rather than by the mask, of which wrappers such as FSDP may make shallow copies.
_tables = WeakIdKeyDictionary()


def table_of(mask: BlockMask) -> BlockTable:
    """Return a mask's table. That waits for the device once, unless we have built the mask."""
    state, table = _tables.get(mask.kv_indices, (None, None))
    if state != _state_of(mask):
        table = _read(mask)
        _tables[mask.kv_indices] = _state_of(mask), table
    return table


class _Identity(weakref.ref):
    """Equal to another only while both refer to the same living tensor."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self() is not None and self() is other()


def _state_of(mask: BlockMask) -> list[Any]:
    tensors = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    versions = [
        (_Identity(x), None if x.is_inference() else version_of(x))
        for x in tensors
        if x is not None
    ]
    return [mask.BLOCK_SIZE, mask.seq_lengths, mask.mask_mod is noop_mask, *versions]


def _read(mask: BlockMask) -> BlockTable:
    (sq, sk), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    rows, columns = -(-sq // height), -(-sk // width)
    kinds = np.zeros((*mask.kv_indices.shape[:2], rows, columns), np.uint8)
    partial = FULL if mask.mask_mod is noop_mask else PARTIAL
    for kind, counts, indices in (
        (partial, mask.kv_num_blocks, mask.kv_indices),
        (FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is None or indices is None:
            continue
        in_row = counts.cpu().numpy()[..., None]
        listed = indices[..., : in_row.max(initial=0)].cpu().numpy()
        is_used = np.arange(listed.shape[3]) < in_row
        blocks = listed[is_used]
        if listed.shape[2] != rows or ((blocks < 0) | (blocks >= columns)).any():
            raise ValueError(
                f"A BlockMask for {sq} queries and {sk} keys in blocks of {height} x {width} has "
                f"{rows} x {columns} blocks. But it has {listed.shape[2]} rows, and lists key "
                f"blocks from {blocks.min(initial=0)} to {blocks.max(initial=0)}. Check its "
                "BLOCK_SIZE and its seq_lengths."
            )
        kinds[(*is_used.nonzero()[:3], blocks)] = kind
    return BlockTable(kinds, (height, width), (sq, sk), mask.kv_indices.device)
