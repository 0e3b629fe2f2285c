"""The host's copy of which blocks a `BlockMask` lists, so that a stack of layers reads it once.

Internal.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_mm.backends.torch_internals import version_of
from mindspeed_mm.backends.tracing import has_values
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

    def as_block_mask(self, mask_mod: MaskMod) -> BlockMask:
        arguments: list[Any] = [self.lengths, *self._lists, self.block_size, mask_mod]
        mask = BlockMask(*arguments)
        # This table itself holds the lists, and would keep the key of its entry alive.
        _tables[mask.kv_indices] = _state_of(mask), self._without_lists
        return mask

    @cached_property
    def _without_lists(self) -> BlockTable:
        return BlockTable(self.kinds, self.block_size, self.lengths, self.device)

    @cached_property
    def _lists(self) -> list[Tensor]:
        by_queries_and_by_keys = self.kinds, self.kinds.swapaxes(2, 3)  # the second is for backward
        return [
            self.on_device(values)
            for kinds in by_queries_and_by_keys
            for kind in (PARTIAL, FULL)
            for values in _listed(kinds == kind)
        ]


def _listed(blocks: NDArray[np.bool_]) -> tuple[Any, Any]:
    """Return how many blocks of each row are True, and their indices at the start of the row."""
    counts, indices = blocks.sum(3, dtype=np.int32), np.zeros(blocks.shape, np.int32)
    columns = np.arange(blocks.shape[3], dtype=np.int32)
    indices[columns < counts[..., None]] = np.broadcast_to(columns, blocks.shape)[blocks]
    return counts, indices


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


def refuse_planning(x: Tensor) -> None:
    """Raise for a tensor without values, beside which no mask's blocks can be known."""
    if not has_values(x):
        raise ValueError(
            "A block mask needs real tensors, but these are meta or fake ones, as in the planner. "
            "Plan the model without the mask, which gives an upper bound on its time."
        )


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
