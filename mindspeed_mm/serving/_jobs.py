"""The queue through which a request reaches the model's thread."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ._errors import RequestError
from ._tensors import Arrays


class Reply(NamedTuple):
    outputs: Arrays
    final: bool


class Job:
    """One accepted request. Any thread may answer it."""

    def __init__(self) -> None:
        self.payload: Any = None  # what the worker made of the inputs
        self.rows = 1
        self.streams = False
        self.nbytes = 0
        self.ended = False  # nobody waits for a reply any more
        self.accepted_ns = time.monotonic_ns()
        self.queued_ns = self.started_ns = 0
        self.compute_ns = (0, 0, 0)  # on inputs, in the model, on outputs
        self._loop = asyncio.get_running_loop()
        self._replies: asyncio.Queue[Reply | RequestError] = asyncio.Queue()

    def answer(self, reply: Reply | RequestError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._replies.put_nowait, reply)

    async def next_reply(self) -> Reply:
        reply = await self._replies.get()
        if isinstance(reply, RequestError):
            raise RequestError(str(reply), reply.status)  # one error may go to many jobs
        return reply


class Inbox:
    """The jobs that wait for the model, oldest first."""

    def __init__(self) -> None:
        self._jobs: dict[Job, None] = {}
        self._arrival = threading.Condition()

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Job) -> None:
        with self._arrival:
            job.queued_ns = time.monotonic_ns()
            self._jobs[job] = None
            self._arrival.notify()

    def withdraw(self, job: Job) -> bool:
        """Return whether the job was still waiting."""
        with self._arrival:
            return self._jobs.pop(job, True) is None

    def wait(self, seconds: float, until: Callable[[list[Job]], Any] = bool) -> list[Job]:
        """Return the waiting jobs as soon as they satisfy `until`, or after `seconds`."""
        with self._arrival:
            self._arrival.wait_for(lambda: until(list(self._jobs)), seconds)
            return list(self._jobs)

    def take(self, jobs: list[Job]) -> list[Job]:
        """Start those of `jobs` that were not withdrawn meanwhile."""
        taken = [job for job in jobs if self.withdraw(job)]
        for job in taken:
            job.started_ns = time.monotonic_ns()
        return taken
