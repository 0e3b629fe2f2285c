"""The plan of one generation step over paged KV caches. Internal."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .devices import Device
from .transfer import to_device


class PagedPlan:
    """Where the new tokens of one generation step are stored, and which tokens they see.

    Build one for each step, and give it to `paged_attention` in every layer. The new tokens are
    packed in the order of the sequences. Each sees the tokens of its own sequence up to itself. So
    one step can mix decoding, prefill and chunks of a prefill.

    Args:
        new_tokens: How many tokens each sequence adds in this step, at least one.
        lengths: The length of each sequence, the new tokens included.
        block_tables: The ids of each sequence's cache blocks in order, enough for that length.
        block_size: The tokens in one block of the caches.
        device: The device of the caches.
    """

    def __init__(
        self,
        new_tokens: Sequence[int],
        lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        *,
        block_size: int,
        device: Device,
    ) -> None:
        _check_sequences(new_tokens, lengths, block_tables, block_size)
        self.new_tokens, self.lengths = list(new_tokens), list(lengths)
        self.block_size, self.device = block_size, device
        self.query_bounds = [0, *accumulate(new_tokens)]
        used = [-(-length // block_size) for length in lengths]
        self._table = np.zeros((len(used), max(used, default=0)), dtype=np.int64)
        for row, table, count in zip(self._table, block_tables, used, strict=True):
            row[:count] = table[:count]
        if self._table.min(initial=0) < 0:
            raise ValueError(f"Block ids start at 0, but a table holds {self._table.min()}.")
        self.blocks_needed = int(self._table.max(initial=-1)) + 1
        self.new_slots = self._last_slots(self.new_tokens)
        # What a back end works out for the first layer and reuses for the others.
        self.prepared: dict[Hashable, Any] = {}

    def slots(self, sequences: Any, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the cache slot of each position, as an array on the host.

        Args:
            sequences: The index of a sequence in this step, or an array of indices that broadcasts
                with `positions`.
            positions: The positions of tokens within their sequences.
        """
        blocks, offsets = np.divmod(positions, self.block_size)
        return self._table[sequences, blocks] * self.block_size + offsets

    def _last_slots(self, counts: list[int]) -> Tensor:
        """Return the slots of each sequence's last `counts` tokens, end to end."""
        sequences = np.repeat(np.arange(len(counts)), counts)
        shifts = np.array(self.lengths, dtype=np.int64) - np.cumsum(counts, dtype=np.int64)
        positions = np.arange(len(sequences)) + shifts[sequences]
        return self._moved(torch.from_numpy(self.slots(sequences, positions)))

    def _int32(self, values: Any) -> Tensor:
        return self._moved(torch.tensor(values, dtype=torch.int32, device="cpu"))

    def _moved(self, values: Tensor) -> Tensor:
        return to_device([values], torch.device(self.device))[0]

    @cached_property
    def all_slots(self) -> Tensor:
        """The slots of all tokens of all sequences, end to end, in int64 on the device."""
        return self._last_slots(self.lengths)

    @cached_property
    def block_table(self) -> Tensor:
        """`[sequences, most blocks]` in int32, the block tables padded with zeros."""
        return self._int32(self._table)

    @cached_property
    def query_offsets(self) -> Tensor:
        """`[sequences + 1]` in int32, the cumulative counts of new tokens, starting with 0."""
        return self._int32(self.query_bounds)

    @cached_property
    def key_offsets(self) -> Tensor:
        """`[sequences + 1]` in int32, the cumulative lengths, starting with 0."""
        return self._int32([0, *accumulate(self.lengths)])

    @cached_property
    def key_counts(self) -> Tensor:
        """`[sequences]` in int32, the length of each sequence."""
        return self._int32(self.lengths)


def _check_sequences(
    new_tokens: Sequence[int],
    lengths: Sequence[int],
    block_tables: Sequence[Sequence[int]],
    block_size: int,
) -> None:
    if not len(new_tokens) == len(lengths) == len(block_tables):
        raise ValueError(
            f"A plan needs one of each per sequence, but has {len(new_tokens)} counts of new "
            f"tokens, {len(lengths)} lengths and {len(block_tables)} block tables."
        )
    for index, (new, length, table) in enumerate(
        zip(new_tokens, lengths, block_tables, strict=True)
    ):
        if not 1 <= new <= length <= len(table) * block_size:
            raise ValueError(
                f"Sequence {index} adds {new} tokens to reach length {length}, in {len(table)} "
                f"blocks of {block_size}. It must add at least one token, count the new ones in "
                "its length, and have blocks for all."
            )
