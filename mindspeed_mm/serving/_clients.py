"""The client processes of a load test. This module is their program, so it imports no torch."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import multiprocessing
import pickle
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._tensors import Array, Arrays, datatype_of

_MOST_PROBLEMS = 5


@dataclass(frozen=True)
class Target:
    """A model on a server, and how tritonclient reaches it."""

    url: str
    protocol: str
    model: str
    timeout: float
    token: str | None = field(default=None, repr=False)

    def library(self, asynchronous: bool = False) -> Any:
        return importlib.import_module(f"tritonclient.{self.protocol}{'.aio' * asynchronous}")

    def connect(self, concurrency: int | None = None) -> Any:
        """Return a client: with `concurrency`, that for asyncio."""
        options: dict[str, Any] = {}
        if self.protocol == "http" and concurrency:
            options = {"conn_timeout": self.timeout, "conn_limit": concurrency}
        elif self.protocol == "http":
            options = {"connection_timeout": self.timeout, "network_timeout": self.timeout}
        return self.library(bool(concurrency)).InferenceServerClient(self.url, **options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of every call."""
        headers = {"authorization": f"Bearer {self.token}"} if self.token else None
        timeout = {"client_timeout": self.timeout} if self.protocol == "grpc" else {}
        return {"headers": headers, **timeout}

    def encode(self, arrays: Mapping[str, Array]) -> list[Any]:
        inputs = []
        for name, array in arrays.items():
            inputs.append(self.library().InferInput(name, list(array.shape), datatype_of(array)))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def header_of(self, result: Any) -> dict[str, Any]:
        return result.get_response(**({"as_json": True} if self.protocol == "grpc" else {}))


@dataclass(frozen=True)
class Plan:
    target: Target
    inputs: Sequence[Arrays]
    expected: Sequence[Arrays]
    requests: int
    processes: int
    concurrency: int | None  # None for synchronous calls
    warmup: int
    max_seconds: float
    rtol: float
    atol: float


@dataclass
class ClientResult:
    """What one process saw. Times are those of the host's monotonic clock."""

    start: float = 0.0
    end: float = 0.0
    answered: list[tuple[int, float]] = field(default_factory=list)  # sample, seconds
    failed: int = 0
    wrong: int = 0
    problems: list[str] = field(default_factory=list)


class _Client:
    """One process's share of the requests: every `processes`-th, from its own number on."""

    def __init__(self, plan: Plan, number: int) -> None:
        self._plan, self._target, self._number = plan, plan.target, number
        self._encoded = [plan.target.encode(arrays) for arrays in plan.inputs]
        self._outcome = ClientResult()

    def run(self, barrier: Any) -> ClientResult:
        if self._plan.concurrency:
            asyncio.run(self._run_async(barrier, self._plan.concurrency))
        else:
            self._run_sync(barrier)
        return self._outcome

    def _run_sync(self, barrier: Any) -> None:
        with self._target.connect() as client:
            for number in range(self._plan.warmup):
                with contextlib.suppress(Exception):  # the counted requests will tell
                    client.infer(**self._arguments(number))
            for number in self._numbers(barrier):
                with self._attempt(number) as results:
                    results.append(client.infer(**self._arguments(number)))

    async def _run_async(self, barrier: Any, concurrency: int) -> None:
        async def keep_one_in_flight() -> None:
            for number in numbers:
                with self._attempt(number) as results:
                    results.append(await client.infer(**self._arguments(number)))

        async with self._target.connect(concurrency) as client:
            for number in range(self._plan.warmup):
                with contextlib.suppress(Exception):
                    await client.infer(**self._arguments(number))
            numbers = self._numbers(barrier)
            await asyncio.gather(*(keep_one_in_flight() for _ in range(concurrency)))

    def _numbers(self, barrier: Any) -> Iterator[int]:
        plan = self._plan
        barrier.wait((plan.warmup + 1) * plan.target.timeout)
        self._outcome.start = self._outcome.end = time.monotonic()
        for number in range(self._number, plan.requests, plan.processes):
            if time.monotonic() - self._outcome.start > plan.max_seconds:
                return
            yield number

    def _sample(self, number: int) -> int:
        """Take the samples in turn, but give no process the same one all the time."""
        count, processes = len(self._encoded), self._plan.processes
        shift = number // processes if processes % count == 0 else 0  # or no swap would show
        return (number + shift) % count

    def _arguments(self, number: int) -> dict[str, Any]:
        inputs = self._encoded[self._sample(number)]
        call = {"model_name": self._target.model, "inputs": inputs, "request_id": f"r{number}"}
        return call | self._target.options

    @contextlib.contextmanager
    def _attempt(self, number: int) -> Iterator[list[Any]]:
        """Time a call, and judge the result that it puts into the list."""
        outcome, results, start = self._outcome, list[Any](), time.monotonic()
        try:
            try:
                yield results
            finally:
                outcome.end = time.monotonic()
            problem = self._fault_of(results[0], number)
        except Exception as error:  # each transport's library has errors of its own
            problem = str(error) or type(error).__name__
            outcome.failed += 1
        else:
            if problem is None:
                outcome.answered.append((self._sample(number), outcome.end - start))
                return
            outcome.wrong += 1
        if len(outcome.problems) < _MOST_PROBLEMS:
            outcome.problems.append(f"Request {number}: {problem}")

    def _fault_of(self, result: Any, number: int) -> str | None:
        if (reply_id := self._target.header_of(result).get("id")) != f"r{number}":
            return f"the reply has the id {reply_id!r}, not 'r{number}'."
        for name, expected in self._plan.expected[self._sample(number)].items():
            if difference := _difference(result.as_numpy(name), expected, self._plan):
                return f"the output {name!r} {difference}."
        return None


def _difference(actual: Array | None, expected: Array, plan: Plan) -> str | None:
    if actual is None:
        return "is missing"
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if actual.dtype.kind in "OSbiu" or expected.dtype == object:
        return None if np.array_equal(actual, expected) else "differs from the expected one"
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if np.allclose(actual, expected, plan.rtol, plan.atol, equal_nan=True):
        return None
    return f"differs from the expected one by {np.abs(actual - expected).max():.3g}"


def _client_process(plan: Plan, number: int, barrier: Any, link: Any) -> None:
    try:
        link.send(_Client(plan, number).run(barrier))
    except BaseException:
        barrier.abort()  # the others may be waiting for this one
        raise


def main() -> None:
    """Read a plan from stdin, and write the outcomes to stdout."""
    plan: Plan = pickle.load(sys.stdin.buffer)
    plan.target.library(bool(plan.concurrency))
    # Forking is safe here, before any connection or thread, and the imports are paid once.
    context = multiprocessing.get_context("fork")
    barrier, links = context.Barrier(plan.processes), []
    for number in range(plan.processes):
        ours, theirs = context.Pipe(duplex=False)
        with theirs:
            arguments = (plan, number, barrier, theirs)
            context.Process(target=_client_process, args=arguments, daemon=True).start()
        links.append(ours)
    pickle.dump([link.recv() for link in links], sys.stdout.buffer)
