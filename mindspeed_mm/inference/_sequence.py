"""A request's tokens, as the scheduler sees them."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ._requests import Images


@dataclass(eq=False)
class SequenceState:
    """A request's tokens, and its blocks of the cache."""

    tokens: list[int]
    images: Images | None = None
    reuses_prefix: bool = True
    computed: int = 0  # the first tokens, whose keys and values are in the cache
    draft_lag: int = 0  # the last of those, which are not yet in the draft model's cache
    cached_tokens: int | None = None  # those that it found in the cache when it first ran
    blocks: list[int] = field(default_factory=list)
    state_row: int = 0  # while it runs, its row among the model's recurrent states
    published: int = 0  # the first blocks, which were offered to other sequences
    block_keys: list[bytes] = field(default_factory=list)

    def key_of_block(self, index: int, block_size: int) -> bytes:
        """Return a digest of all that the keys and values of a full block depend on."""
        keys = self.block_keys
        while len(keys) <= index:
            start = len(keys) * block_size
            content = array("q", self.tokens[start : start + block_size]).tobytes()
            # All images or videos have the same placeholder ids. Later blocks inherit the digest.
            if self.images and start <= self.images.token_indices[0] < start + block_size:
                content += self.images.digest + b"%d" % self.images.token_indices[0]
            keys.append(hashlib.sha256((keys[-1] if keys else bytes(32)) + content).digest())
        return keys[index]


class SequenceInput(NamedTuple):
    """Tokens that go into a sequence at `start`, and the positions whose logits are wanted."""

    sequence: SequenceState
    start: int
    tokens: list[int]
    wanted: Sequence[int]
