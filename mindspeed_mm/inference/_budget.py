"""How much of each kind of cache a rank can afford."""

from __future__ import annotations

import sys
from typing import NamedTuple


class CacheBudget(NamedTuple):
    """One rank's memory for its caches, and their prices, in bytes. A price may be 0."""

    total: int
    per_block: int  # of the KV cache
    per_state: int  # of one running request, over all recurrent layers

    def affordable_states(self, fewest_blocks: int, blocks_per_request: int) -> int:
        """Return how many requests to keep a recurrent state for, which is at least one.

        Each state leaves as many bytes to the blocks as it takes, or those of the longest request
        if they are fewer. Together they leave `fewest_blocks`.
        """
        if not self.per_state:
            return sys.maxsize
        per_request = self.per_state + min(self.per_state, blocks_per_request * self.per_block)
        spare = self.total - fewest_blocks * self.per_block
        return max(min(self.total // per_request, spare // self.per_state), 1)

    def affordable_blocks(self, states: int) -> int:
        """Return how many blocks fit beside that many recurrent states."""
        spare = self.total - states * self.per_state
        if spare < 0:
            return 0
        return spare // self.per_block if self.per_block else sys.maxsize
