"""The life of a request, from its admission to its last reply, whatever the transport."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, TypeVar

from ._errors import RequestError, Status
from ._jobs import Job, Reply
from ._limits import Limits
from ._memory import MemoryBudget
from ._metadata import VERSION, model_config, model_metadata
from ._requests import InferRequest, refuse_parameters
from ._worker import Worker
from .token import carries_token

T = TypeVar("T")

LONGEST_ID = 1024


class Service:
    """One model behind the protocol. Its requests are handled on the network's event loop."""

    def __init__(self, name: str, worker: Worker, limits: Limits, token: str | None) -> None:
        self.name, self.limits, self.signature = name, limits, worker.signature
        self.accepting = True
        self.stall: str | None = None  # which rank is silent
        self.loss: str | None = None  # why the open requests were given up
        self.memory = MemoryBudget(limits)
        self._worker, self._token = worker, token
        self._open: set[Job] = set()

    @property
    def is_ready(self) -> bool:
        return self.accepting and self.stall is None

    def authorize(self, authorization: str) -> None:
        if self._token is not None and not carries_token(authorization, self._token):
            raise RequestError(
                "This server needs its token. Send the header 'authorization: Bearer TOKEN'.",
                Status.UNAUTHENTICATED,
            )

    def has_model(self, name: str, version: str = "") -> bool:
        return name == self.name and version in ("", VERSION)

    def check_model(self, name: str, version: str = "") -> None:
        if not self.has_model(name, version):
            asked = f"{name!r} in version {version!r}" if version else repr(name)
            raise RequestError(
                f"There is no model {asked}. This server has {self.name!r} in version {VERSION}.",
                Status.NOT_FOUND,
            )

    # Descriptions

    def index(self) -> list[dict[str, Any]]:
        state = {"state": "READY" if self.accepting else "UNLOADING"}
        if self.accepting and self.stall is not None:
            state = {"state": "UNAVAILABLE", "reason": self.stall}
        return [{"name": self.name, "version": VERSION, **state}]

    def model_metadata(self) -> dict[str, Any]:
        return model_metadata(self.name, self.signature)

    def model_config(self) -> dict[str, Any]:
        return model_config(self.name, self.signature, self._worker.batch_delay)

    def statistics(self) -> dict[str, Any]:
        report = self._worker.statistics.report()
        return {"model_stats": [{"name": self.name, "version": VERSION, **report}]}

    def metrics(self) -> str:
        gauges = {
            "nv_inference_pending_request_count": ("Waiting for a batch", len(self._worker.inbox)),
            "mindspeed_mm_open_requests": ("Accepted and not yet answered", len(self._open)),
            "mindspeed_mm_input_bytes": ("Held by the open requests", self.memory.inputs),
            "mindspeed_mm_unsent_bytes": ("Replies that streams have not read", self.memory.unsent),
            **self._worker.gauges(),
        }
        return self._worker.statistics.metrics(f'model="{self.name}",version="{VERSION}"', gauges)

    # Inference

    @contextlib.contextmanager
    def admit(self) -> Iterator[Job]:
        """Hold a place in the queue, from before a request is read until it is answered.

        To leave the block early is to cancel the request.
        """
        job, statistics = Job(), self._worker.statistics
        self._open.add(job)  # before `accepting` is read, or the model's thread could miss it
        try:
            self._check_room()
            yield job
        except BaseException as error:
            status = Status.FAILED if isinstance(error, Exception) else Status.CANCELLED
            status = error.status if isinstance(error, RequestError) else status
            statistics.count_failure(status, time.monotonic_ns() - job.accepted_ns)
            raise
        else:
            total, queued = time.monotonic_ns() - job.accepted_ns, job.started_ns - job.queued_ns
            statistics.count_success(job.rows, total, queued, job.compute_ns)
        finally:
            job.ended = True
            self._worker.inbox.withdraw(job)
            self.memory.inputs -= job.nbytes
            self._open.remove(job)

    def _check_room(self) -> None:
        if not self.accepting:
            raise RequestError("The server is shutting down. Try later.", Status.TRY_LATER)
        if len(self._open) > self.limits.max_queue_size:
            raise _full(f"max_queue_size={self.limits.max_queue_size} requests")

    def charge(self, job: Job, nbytes: int) -> None:
        """Note that a request now holds `nbytes` in all, and refuse it if there is no room."""
        self.memory.inputs += nbytes - job.nbytes
        job.nbytes = nbytes
        if not self.memory.fits(nbytes):
            raise _full(f"max_queue_bytes={self.limits.max_queue_bytes} bytes")

    async def upload(self, reading: Awaitable[T]) -> T:
        """Wait for a request to arrive, but not for so long that it blocks others' places."""
        try:
            return await asyncio.wait_for(reading, seconds := self.limits.max_upload_seconds)
        except asyncio.TimeoutError:
            message = f"The request did not arrive within max_upload_seconds={seconds}."
            raise RequestError(message, Status.TOO_SLOW) from None

    async def infer(self, job: Job, request: InferRequest) -> Reply:
        await self._prepare(job, request)
        if job.streams:
            raise RequestError(
                "stream is on, but this call has one reply. Turn it off, or use generate_stream "
                "or a gRPC stream."
            )
        self._worker.inbox.put(job)
        return await self._first_reply(job, request)

    async def stream(self, job: Job, request: InferRequest) -> AsyncIterator[Reply]:
        await self._prepare(job, request)
        self._worker.inbox.put(job)
        yield (reply := await self._first_reply(job, request))
        while not reply.final:
            yield (reply := _select(await job.next_reply(), request))

    async def _prepare(self, job: Job, request: InferRequest) -> None:
        refuse_parameters("the request", request.parameters.keys() - {"timeout"})
        if type(timeout := request.parameters.get("timeout", 0)) is not int or timeout >> 63:
            raise RequestError(f"timeout={timeout!r} must be a number of microseconds.")
        if len(request.id) > LONGEST_ID:
            raise RequestError(f"The id must have at most {LONGEST_ID} characters.")
        inputs = self.signature.read(request, self.limits)
        # An array is a view of the request's bytes, unless it was made from a list of values.
        copies = (x.name for x in request.inputs if not isinstance(x.data, memoryview))
        self.charge(job, job.nbytes + sum(inputs[name].nbytes for name in copies))
        request.inputs.clear()  # such a list is many times the size of its array
        if self.signature.max_batch_size:
            job.rows = len(next(iter(inputs.values())))
        try:
            added = await self._worker.prepare(job, inputs)
        except ValueError as error:
            raise RequestError(str(error)) from None
        self.charge(job, job.nbytes + added)

    async def _first_reply(self, job: Job, request: InferRequest) -> Reply:
        def expire() -> None:
            if self._worker.inbox.withdraw(job):
                message = f"The request waited for its timeout={timeout} microseconds. Try later."
                job.answer(RequestError(message, Status.TRY_LATER))

        with contextlib.ExitStack() as stack:
            if timeout := request.parameters.get("timeout"):
                stack.callback(asyncio.get_running_loop().call_later(timeout / 1e6, expire).cancel)
            return _select(await job.next_reply(), request)

    # From other threads

    @property
    def is_idle(self) -> bool:
        return not self._open

    def abandon(self, reason: str) -> None:
        """Answer every open request with an error, and accept no other."""
        self.accepting, self.loss = False, self.loss or reason
        for job in self._open.copy():
            job.answer(RequestError(reason, Status.TRY_LATER))


def _full(limit: str) -> RequestError:
    return RequestError(f"The queue is full, at {limit}. Try later.", Status.TRY_LATER)


def _select(reply: Reply, request: InferRequest) -> Reply:
    names = [name for name in request.outputs or reply.outputs if name in reply.outputs]
    return Reply({name: reply.outputs[name] for name in names}, reply.final)
