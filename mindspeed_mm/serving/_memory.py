"""Account for the memory that `max_queue_bytes` bounds.

It counts the inputs of requests, and the replies that streams have not yet sent.
"""

from __future__ import annotations

from typing import Protocol

from ._errors import RequestError, Status
from ._limits import Limits


class _UnsentReplies(Protocol):
    """What the account needs of an `Outbox`."""

    nbytes: int

    @property
    def lag(self) -> float: ...

    def drop(self, reason: RequestError) -> None: ...


class MemoryBudget:
    """The account of one server. Only the network's loop changes it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.inputs = self.unsent = 0
        self.outboxes: set[_UnsentReplies] = set()

    @property
    def is_congested(self) -> bool:
        """Whether the model should wait for clients to read, before it makes more replies."""
        return self.unsent > 0 and self.inputs + self.unsent > self._limits.max_queue_bytes

    def fits(self, nbytes: int = 0) -> bool:
        """Say whether the limit holds. If not, first drop the streams that have stopped reading.

        A request of `nbytes` fits if nothing else is held, however large it is.
        """
        limit, seconds = self._limits.max_queue_bytes, self._limits.max_unread_seconds
        while self.inputs + self.unsent > max(limit, nbytes):
            stalled = [box for box in self.outboxes if box.lag > seconds]
            if not stalled:
                return False
            message = (
                f"This stream's replies lay unread for max_unread_seconds={seconds}, while the "
                f"server was at max_queue_bytes={limit}. Read the replies while you send."
            )
            max(stalled, key=lambda box: box.nbytes).drop(RequestError(message, Status.TOO_LARGE))
        return True
