"""One pool of ranks, which tests of every world size reuse. Internal."""

import atexit
import contextlib
import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from mindspeed_mm.launching.failure import Failure, RankError, raise_first_failure
from mindspeed_mm.launching.fork_server import can_fork_ranks

from ._coverage import Measurement
from ._fixtures import FixtureError
from ._logs import Output
from ._pickling import pack
from ._warnings import current_filters, show_once
from .caller import Request
from .local import Death, Event, LocalRanks
from .process_state import ProcessState
from .worker import Report, Task

_GRACE = 0.5  # seconds for the other ranks to report once one has failed
_VERDICT_TIMEOUT = 5.0
_CLEANUP_TIMEOUT = 20.0

# torch imports the second on a first backward pass or optimizer step, which takes seconds.
_ALWAYS_PRELOADED = (f"{__package__}.worker", "torch._dynamo")
_preloaded: list[str] = []


def preload(*modules: str) -> None:
    """Import `modules` once for all ranks of `run_ranks`, instead of once on each.

    Only imports inside a function need this. The function's own module is always preloaded, with
    all that it imports at the top. It has no effect where ranks cannot be forked, as on a machine
    with an accelerator, or while coverage is measured.

    Args:
        *modules: the modules' full names, such as `"transformers.models.llama"`.
    """
    _preloaded.extend(name for name in modules if name not in _preloaded)


class Ranks(Protocol):
    """Rank processes, on this host or on those of a job."""

    @property
    def usable(self) -> bool: ...

    def prepare(self, count: int, state: ProcessState) -> None:
        """Have the first `count` ranks running. If they are forked, import the modules first."""

    def assign(self, task: Task, state: ProcessState) -> None:
        """Hand the task to its ranks."""

    def send(self, rank: int, message: object) -> None: ...

    def poll(self, ranks: Sequence[int], timeout: float) -> list[Event]:
        """Return what these ranks have printed and sent. Wait at most `timeout` for something."""

    def stack(self, rank: int) -> str: ...

    def verdicts(self, rank: int) -> list[str]:
        """Return what the rank has noted since the last call, about whom it waits for."""

    def stop(self) -> list[Event]:
        """End all rank processes, and return what they printed last."""

    def close(self) -> None: ...


class Pool:
    """Runs one call at a time on its first `world_size` ranks, in a new process group each time."""

    def __init__(self, ranks: Ranks | None = None, *, clone_caller: bool = False) -> None:
        """With `clone_caller`, ranks inherit this process's imports instead of repeating them."""
        self._owner = os.getpid()
        self._can_fork = can_fork_ranks()
        self._ranks = ranks or LocalRanks(fork=self._can_fork, clone_caller=clone_caller)
        self._task_numbers = itertools.count()
        self._lock = threading.RLock()
        self._busy = False

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self._ranks.usable

    def run(
        self, call: Callable[[], Any], world_size: int, timeout: float, device: Any = None
    ) -> list[Any]:
        __tracebackhide__ = True
        packed, modules = _pack_call(call)
        coverage = Measurement.current()
        if self._can_fork:  # what is imported before the fork is not measured
            modules = [*_ALWAYS_PRELOADED, *([] if coverage else _preloaded), *modules]
        state = ProcessState.here(modules)
        number = next(self._task_numbers)
        task = Task(packed, world_size, device, number, timeout, current_filters(), coverage)
        reports: dict[int, Report] = {}
        try:
            self._run_task(task, state, reports)
        finally:
            show_once(reports[rank].warnings for rank in sorted(reports))
            if coverage:
                coverage.save(report.coverage for report in reports.values())
        outcomes: dict[int, Any] = {rank: report.outcome for rank, report in reports.items()}
        raise_first_failure(outcomes, world_size)
        return [pickle.loads(outcomes[rank]) for rank in range(world_size)]

    def close(self) -> None:
        if self.usable:
            self._stop_ranks()
            self._ranks.close()

    def _run_task(self, task: Task, state: ProcessState, reports: dict[int, Report]) -> None:
        __tracebackhide__ = True
        with self._exclusive():
            self._ranks.prepare(task.world_size, state)
            try:
                self._ranks.assign(task, state)
                self._gather(task, reports)
                reusable = len(reports) == task.world_size and self._clean_up(task.world_size)
            except BaseException:
                self._stop_ranks()
                raise
            if not reusable:
                self._stop_ranks()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise RuntimeError("run_ranks was called while answering one of its own ranks.")
            self._busy = True
            try:
                yield
            finally:
                self._busy = False

    def _gather(self, task: Task, reports: dict[int, Report]) -> None:
        """Collect the reports: all of them, unless one is of a failure."""
        __tracebackhide__ = True
        deadline, failed = time.monotonic() + task.timeout, False
        while busy := [rank for rank in range(task.world_size) if rank not in reports]:
            if time.monotonic() > deadline:
                if failed:
                    return
                raise RankError(self._describe_hang(task, busy))
            for rank, message in _relayed(self._ranks.poll(busy, 0.1)):
                if isinstance(message, Death):
                    raise RankError(message.text)
                if isinstance(message, Request):
                    self._ranks.send(rank, message.answer())
                    continue
                reports[rank] = message
                if isinstance(message.outcome, Failure):
                    deadline, failed = min(deadline, time.monotonic() + _GRACE), True

    def _clean_up(self, world_size: int) -> bool:
        """Have the ranks leave their groups, and tell whether they are fit for another task."""
        busy, deadline = list(range(world_size)), time.monotonic() + _CLEANUP_TIMEOUT
        for rank in busy:
            self._ranks.send(rank, None)
        while busy and time.monotonic() < deadline:
            for rank, message in _relayed(self._ranks.poll(busy, 0.1)):
                if message is not None:
                    return False
                busy.remove(rank)
        return not busy

    def _stop_ranks(self) -> None:
        _relayed(self._ranks.stop())

    def _describe_hang(self, task: Task, busy: list[int]) -> str:
        states = [
            f"Rank {rank} is at:\n{self._ranks.stack(rank) or 'It does not respond.'}"
            if rank in busy
            else f"Rank {rank} has returned."
            for rank in range(task.world_size)
        ]
        verdict = self._first_verdict(busy)
        heading = f"The ranks did not finish within timeout={task.timeout:g} s. {verdict}"
        return "\n\n".join([heading.strip(), *states])

    def _first_verdict(self, ranks: list[int]) -> str:
        """Each rank that is not paused notes one at the timeout: empty, if it cannot tell."""
        deadline = time.monotonic() + _VERDICT_TIMEOUT
        while ranks and time.monotonic() < deadline:
            time.sleep(0.05)
            noted = {rank: self._ranks.verdicts(rank) for rank in ranks}
            if verdict := next((line for lines in noted.values() for line in lines if line), None):
                return verdict
            ranks = [rank for rank in ranks if not noted[rank]]
        return ""


def _pack_call(call: Callable[[], Any]) -> tuple[bytes, list[str]]:
    __tracebackhide__ = True
    try:
        return pack(call)
    except FixtureError as error:
        raise error.with_traceback(None) from None
    except Exception as error:
        raise TypeError(
            f"The function and its arguments are pickled for the ranks, which failed: {error}. "
            "Create that object inside the function instead."
        ) from error


def _relayed(events: list[Event]) -> list[Event]:
    """Print what the ranks have printed, each line under its rank, and return the other events."""
    for rank, message in events:
        if isinstance(message, Output):
            stream = sys.stdout if message.stream == "out" else sys.stderr
            stream.write("".join(f"[rank {rank}] {line}\n" for line in message.lines))
    return [(rank, message) for rank, message in events if not isinstance(message, Output)]


_pool: Pool | None = None


def shared_pool(*, clone_caller: bool = False) -> Pool:
    """Return this process's pool, starting it if there is none."""
    if _pool is None or not _pool.usable:
        return set_shared_pool(Pool(clone_caller=clone_caller))
    return _pool


def set_shared_pool(pool: Pool) -> Pool:
    """Make `pool` the one that `run_ranks` uses, for as long as it is usable."""
    global _pool
    _pool = pool
    atexit.register(pool.close)
    return pool
