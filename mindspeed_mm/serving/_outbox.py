"""The replies that a stream has yet to send."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from ._errors import RequestError, Status
from ._memory import MemoryBudget

_ENTRY_BYTES = 200  # what Python keeps in addition to a waiting reply's own bytes


class Outbox:
    """One stream's replies, sent in order. Here they hold memory, but no place in the queue.

    Args:
        on_drop: is told why, if replies are thrown away.
    """

    def __init__(
        self,
        memory: MemoryBudget,
        send: Callable[[bytes], Awaitable[None]],
        on_drop: Callable[[RequestError], None],
    ) -> None:
        self._memory, self._send, self._on_drop = memory, send, on_drop
        self._waiting: deque[tuple[bytes, float, Callable[[], None] | None]] = deque()
        self._sender: asyncio.Task | None = None
        self._open = True
        self.nbytes = 0

    @property
    def lag(self) -> float:
        """The seconds for which the oldest reply has waited."""
        return time.monotonic() - self._waiting[0][1] if self._waiting else 0.0

    def put(self, data: bytes, on_sent: Callable[[], None] | None = None) -> None:
        if not self._open:
            return
        self._waiting.append((data, time.monotonic(), on_sent))
        self._count(len(data) + _ENTRY_BYTES)
        self._memory.outboxes.add(self)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())

    async def flush(self) -> None:
        """Wait until nothing is being sent."""
        if self._sender is not None:
            await self._sender

    def drop(self, reason: RequestError) -> None:
        """Send no more than the reply that the transport has taken already."""
        if self._open:
            self._discard()
            self._on_drop(reason)

    def close(self) -> None:
        self._discard()
        if self._sender is not None:
            self._sender.cancel()

    def _discard(self) -> None:
        self._open = False
        self._waiting.clear()
        self._count(-self.nbytes)
        self._memory.outboxes.discard(self)

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._memory.unsent += nbytes

    async def _send_all(self) -> None:
        while self._waiting:
            try:
                await self._send(self._waiting[0][0])
            except Exception:  # each transport has errors of its own
                self.drop(RequestError("The client has left.", Status.CANCELLED))
            if self._open:
                self._retire()

    def _retire(self) -> None:
        data, _, on_sent = self._waiting.popleft()
        self._count(-len(data) - _ENTRY_BYTES)
        if on_sent is not None:
            on_sent()
