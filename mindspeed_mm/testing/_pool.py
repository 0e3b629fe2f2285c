"""One pool of rank processes, which every test and every world size shares."""

import atexit
import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import torch

from ._failure import Failure, RankError, describe_death, failures_among, raise_first_failure
from ._nursery import python_command, run_nursery
from ._parcel import Surroundings, pack
from ._worker import Task, host_store, log_file

_GRACE = 0.5  # seconds for the other ranks to report once one has failed
_VERDICT_TIMEOUT = 5.0
_LOGS = ("out", "err", "stack", "verdict")
_CLEANUP_TIMEOUT = 20.0
_IMPORT_TIMEOUT = 600.0
_WORTH_A_RESTART = 0.2  # seconds of importing that cost each rank more than being forked again

# torch imports the second on a first backward pass or optimizer step, which takes seconds.
_preloaded = [f"{__package__}._worker", "torch._dynamo"]


def preload(*modules: str) -> None:
    """Import `modules` once for all ranks, instead of once on each.

    Only imports inside a function need this. The function's own module, with all that it imports
    at the top, is always treated so.
    """
    _preloaded.extend(name for name in modules if name not in _preloaded)


def can_fork_ranks() -> bool:
    """A device's driver does not survive a fork, and a mere import may start it."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


class _Rank:
    """The caller's end of one rank process."""

    def __init__(self, number: int, pid: int, connection: Connection, folder: Path) -> None:
        self.number, self.pid, self.connection = number, pid, connection
        self._logs = {
            kind: log_file(folder, number, kind).open(encoding="utf-8", errors="replace")
            for kind in _LOGS
        }

    def relay_output(self) -> None:
        sys.stdout.write(self._logs["out"].read())
        sys.stderr.write(self._logs["err"].read())

    def crash_report(self) -> str:
        return self._logs["stack"].read()

    def verdicts(self) -> list[str]:
        """Return what the rank has noted since the last call, about whom it waits for."""
        return self._logs["verdict"].read().splitlines()

    def current_stack(self) -> str:
        os.kill(self.pid, signal.SIGUSR1)
        stack, deadline = "", time.monotonic() + 5
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self.crash_report()
            if stack and not more:
                break
            stack += more
        # The frames below the task are ours, and those of the process that we were forked from.
        lines = stack.splitlines()
        return "\n".join(itertools.takewhile(lambda line: "_worker.py" not in line, lines))

    def close(self) -> None:
        self.relay_output()
        self.connection.close()
        for log in self._logs.values():
            log.close()


class Pool:
    """Runs one call at a time on its first `world_size` ranks, in a new process group each time."""

    def __init__(self, *, clone_caller: bool = False) -> None:
        """With `clone_caller`, ranks inherit this process's imports instead of repeating them."""
        self.owner = os.getpid()
        self._can_fork = can_fork_ranks()
        self._folder = Path(tempfile.mkdtemp(prefix="mindspeed-mm-ranks-"))
        self._ranks: list[_Rank] = []
        self._learned: set[tuple[str, str | None]] = set()
        self._task_numbers = itertools.count()
        self._lock = threading.Lock()
        self._start_nursery(clone_caller and self._can_fork and threading.active_count() == 1)
        self._store = host_store()  # only now, since it starts a thread

    @property
    def usable(self) -> bool:
        return self.owner == os.getpid() and not self._nursery.closed

    def run(
        self, call: Callable[[], Any], world_size: int, timeout: float, device: Any = None
    ) -> list[Any]:
        __tracebackhide__ = True
        try:
            packed, modules = pack(call)
        except Exception as error:
            raise TypeError(
                f"The function and its arguments are pickled for the ranks, which failed: {error}. "
                "Create that object inside the function instead."
            ) from error
        surroundings = Surroundings.here([*_preloaded, *modules] if self._can_fork else modules)
        with self._lock:
            self._learn(surroundings)
            ranks = self._first_ranks(world_size)
            port, number = self._store.port, next(self._task_numbers)
            task = Task(packed, surroundings, world_size, device, port, number, timeout)
            try:
                outcomes = self._gather(ranks, task)
            except BaseException:
                self._stop_ranks()
                raise
            if len(outcomes) < world_size or not self._clean_up(ranks):
                self._stop_ranks()
        raise_first_failure(outcomes, world_size)
        return [pickle.loads(outcomes[rank]) for rank in range(world_size)]

    def close(self) -> None:
        if self.usable:
            self._nursery.close()  # at which it ends the ranks, then itself
            for rank in self._ranks:
                rank.close()
            self._ranks.clear()
            self._wait_for_nursery()

    def _start_nursery(self, clone: bool) -> None:
        self._nursery, theirs = Pipe()
        self._wait_for_nursery: Callable[[], object]
        if not clone:
            command = python_command("_nursery", theirs.fileno(), self._folder)
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self._wait_for_nursery = process.wait
        elif pid := os.fork():
            self._wait_for_nursery = lambda: os.waitpid(pid, 0)
        else:
            self._nursery.close()
            run_nursery(theirs, self._folder)
        theirs.close()

    def _ask(self, request: str, *arguments: object, handle: int | None = None) -> Any:
        try:
            self._nursery.send((request, arguments))
            if handle is not None:
                send_handle(self._nursery, handle, 0)
            if not self._nursery.poll(_IMPORT_TIMEOUT):
                raise TimeoutError(f"no answer in {_IMPORT_TIMEOUT:g} s")
            return self._nursery.recv()
        except BaseException as error:
            self._nursery.close()  # a late answer must not pass for that to the next request
            if isinstance(error, EOFError | OSError):
                raise RankError(f"The process that starts the ranks failed: {error!r}") from error
            raise

    def _learn(self, surroundings: Surroundings) -> None:
        if self._can_fork and not self._learned.issuperset(surroundings.modules.items()):
            self._learned.update(surroundings.modules.items())
            if self._ask("learn", surroundings) > _WORTH_A_RESTART:
                self._stop_ranks()

    def _first_ranks(self, count: int) -> list[_Rank]:
        if wait([rank.connection for rank in self._ranks], timeout=0):  # one has died while idle
            self._stop_ranks()
        for number in range(len(self._ranks), count):
            for kind in _LOGS:
                log_file(self._folder, number, kind).write_bytes(b"")
            ours, theirs = Pipe()
            with theirs:
                pid = self._ask("start", number, not self._can_fork, handle=theirs.fileno())
            self._ranks.append(_Rank(number, pid, ours, self._folder))
        return self._ranks[:count]

    def _gather(self, ranks: list[_Rank], task: Task) -> dict[int, Any]:
        """Hand out the task and collect the outcomes: all of them, unless one is a failure."""
        for rank in ranks:
            rank.verdicts()  # those of earlier tasks
            with contextlib.suppress(ConnectionError):  # a death is reported below
                rank.connection.send(task)
        outcomes: dict[int, Any] = {}
        deadline = time.monotonic() + task.timeout
        while len(outcomes) < len(ranks) and time.monotonic() < deadline:
            busy = [rank for rank in ranks if rank.number not in outcomes]
            ready = wait([rank.connection for rank in busy], timeout=0.1)
            for rank in busy:
                if rank.connection in ready:
                    outcomes[rank.number] = self._receive(rank)
                    if isinstance(outcomes[rank.number], Failure):
                        deadline = min(deadline, time.monotonic() + _GRACE)
                rank.relay_output()
        if len(outcomes) < len(ranks) and not failures_among(outcomes):
            raise RankError(_describe_hang(ranks, outcomes, task.timeout))
        return outcomes

    def _receive(self, rank: _Rank) -> bytes | Failure:
        try:
            return rank.connection.recv()
        except (EOFError, ConnectionError):
            report, verdicts = rank.crash_report(), rank.verdicts()
            death = describe_death(rank.number, self._stop(rank))
            raise RankError("\n".join([*verdicts[-1:], death, report]).strip()) from None

    def _clean_up(self, ranks: list[_Rank]) -> bool:
        """Have the ranks leave their groups, and tell whether they are fit for another task."""
        try:
            for rank in ranks:
                rank.connection.send(None)
            return all(
                rank.connection.poll(_CLEANUP_TIMEOUT) and rank.connection.recv() is None
                for rank in ranks
            )
        except (EOFError, ConnectionError):
            return False

    def _stop(self, rank: _Rank) -> int:
        self._ranks.remove(rank)
        code = self._ask("stop", rank.pid) if self.usable else 0
        rank.close()
        return code

    def _stop_ranks(self) -> None:
        for rank in list(self._ranks):
            self._stop(rank)


def _describe_hang(ranks: list[_Rank], outcomes: dict[int, Any], timeout: float) -> str:
    reports = [
        f"Rank {rank.number} has returned."
        if rank.number in outcomes
        else f"Rank {rank.number} is at:\n{rank.current_stack() or 'It does not respond.'}"
        for rank in ranks
    ]
    verdict = _first_verdict([rank for rank in ranks if rank.number not in outcomes])
    heading = f"The ranks did not finish within timeout={timeout:g} s. {verdict}"
    return "\n\n".join([heading.strip(), *reports])


def _first_verdict(ranks: list[_Rank]) -> str:
    """Each rank that is not paused notes one at the timeout, which is empty if it cannot tell."""
    deadline = time.monotonic() + _VERDICT_TIMEOUT
    while ranks and time.monotonic() < deadline:
        time.sleep(0.05)
        noted = {rank: rank.verdicts() for rank in ranks}
        if verdict := next((line for lines in noted.values() for line in lines if line), None):
            return verdict
        ranks = [rank for rank in ranks if not noted[rank]]
    return ""


_pool: Pool | None = None


def shared_pool(*, clone_caller: bool = False) -> Pool:
    """Return this process's pool, starting it if there is none."""
    global _pool
    if _pool is None or not _pool.usable:
        _pool = Pool(clone_caller=clone_caller)
        atexit.register(_pool.close)
    return _pool
