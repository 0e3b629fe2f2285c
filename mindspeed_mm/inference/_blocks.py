"""Allocate the blocks of the KV cache, reusing those of a common prefix."""

from __future__ import annotations

import heapq
from collections import OrderedDict

from ._sequence import SequenceState


class BlockManager:
    """Hands out blocks. A full block keeps its content after its last user, until it is needed."""

    def __init__(self, num_blocks: int, block_size: int, share_prefixes: bool = True) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.share_prefixes = share_prefixes
        self._users = [0] * num_blocks
        self._empty = list(range(num_blocks))  # a heap: a rising run is read without a copy
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but full, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def admit(self, sequence: SequenceState) -> bool:
        """Give a sequence blocks for all its tokens, or nothing. It skips what is cached."""
        found = self._cached_prefix(sequence)
        needed = self._blocks_for(len(sequence.tokens)) - len(found)
        if needed + sum(block in self._idle for block in found) > self.num_free:
            return False
        for block in found:
            self._idle.pop(block, None)
            self._users[block] += 1
        sequence.blocks, sequence.published = found, len(found)
        sequence.computed = len(found) * self.block_size
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: SequenceState, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        needed = self._blocks_for(length) - len(sequence.blocks)
        if needed > self.num_free:
            return False
        sequence.blocks += [self._take() for _ in range(needed)]
        return True

    def publish(self, sequence: SequenceState) -> None:
        """Let other sequences find the blocks that this one has filled."""
        full = (sequence.computed - sequence.draft_lag) // self.block_size
        while self.share_prefixes and sequence.published < full:
            block = sequence.blocks[sequence.published]
            key = sequence.key_of_block(sequence.published, self.block_size)
            if self._block_of.setdefault(key, block) == block:
                self._key_of[block] = key
            sequence.published += 1

    def release(self, sequence: SequenceState) -> None:
        # The end of a prefix is evicted first: without the start, it could not be found.
        for block in reversed(sequence.blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                heapq.heappush(self._empty, block)
        sequence.blocks = []
        sequence.computed = sequence.draft_lag = sequence.published = 0

    def forget_prefixes(self) -> None:
        self._empty = sorted([*self._empty, *self._idle])
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _cached_prefix(self, sequence: SequenceState) -> list[int]:
        found: list[int] = []
        # The last token is always computed, for its logits.
        most = (len(sequence.tokens) - 1) // self.block_size
        while self._block_of and sequence.reuses_prefix and len(found) < most:
            block = self._block_of.get(sequence.key_of_block(len(found), self.block_size))
            if block is None:
                break
            found.append(block)
        return found

    def _take(self) -> int:
        if self._empty:
            block = heapq.heappop(self._empty)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block
