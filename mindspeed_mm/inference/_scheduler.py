"""Which tokens of which requests go into the next step."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ._blocks import BlockManager
from ._sequence import SequenceState


class Chunk(NamedTuple):
    """The tokens `start` to `stop` of a sequence, which one step computes."""

    sequence: SequenceState
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        """Whether it reaches the end of the known tokens, so that the step yields a new one."""
        return self.stop == len(self.sequence.tokens)


class Scheduler:
    """Serves sequences in order of arrival, with prefill and decoding in the same step.

    When blocks run out, the newest sequence gives up its own, and is recomputed later. The oldest
    always advances, so all end, provided that each fits the cache alone.
    """

    def __init__(self, blocks: BlockManager, max_batch_size: int, max_batch_tokens: int) -> None:
        self.blocks = blocks
        self.max_batch_size, self.max_batch_tokens = max_batch_size, max_batch_tokens
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._free_rows: list[int] = []  # of the recurrent states, left by earlier sequences

    def _has_waiting(self) -> bool:
        return bool(self.waiting)

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, with room for them in the cache."""
        chunks: list[Chunk] = []
        budget = self.max_batch_tokens
        while budget > 0 and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            if not self._make_room(sequence):
                break
            stop = min(len(sequence.tokens), sequence.computed + budget)
            chunks.append(Chunk(sequence, sequence.computed, stop))
            budget -= stop - sequence.computed
        return chunks

    def reserve_drafts(self, sequence: SequenceState, wanted: int) -> int:
        """Return how many draft tokens have room. Nobody is preempted for a guess."""
        length = len(sequence.tokens)
        if wanted and not self.blocks.grow(sequence, length + wanted):
            return len(sequence.blocks) * self.blocks.block_size - length
        return wanted

    def mark_computed(self, sequence: SequenceState, count: int) -> None:
        """Record that the cache now holds the first `count` tokens of a sequence."""
        sequence.computed = count
        self.blocks.publish(sequence)

    def rewind(self, chunks: list[Chunk]) -> None:
        """Have the sequences of a step computed again from their first tokens."""
        for chunk in chunks:
            chunk.sequence.computed = 0

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        sequence = self.waiting[0]
        if not self.blocks.admit(sequence):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.state_row = self._free_rows.pop() if self._free_rows else len(self.running)
        self.running.append(self.waiting.popleft())
        return True

    def _stop(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence)
        self._free_rows.append(sequence.state_row)

    def _make_room(self, sequence: SequenceState) -> bool:
        while not self.blocks.grow(sequence, len(sequence.tokens)):
            newest = self.running[-1]
            self._stop(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True
