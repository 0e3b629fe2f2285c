"""Start, watch and end the rank processes of this host."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mindspeed_mm.launching._server_process import python_command, run_fork_server
from mindspeed_mm.launching.failure import RankError, describe_death

from ._caller import Request
from ._pickled_call import Surroundings
from .worker import LOOPBACK, Place, Task, host_store, log_file

IMPORT_TIMEOUT = 600.0
_LOGS = ("out", "err", "stack", "verdict")
_WORTH_A_RESTART = 0.2  # seconds of importing that cost each rank more than being forked again

Event = tuple[int, Any]  # a rank, and its `Output`, its `Death` or a message that it has sent


@dataclass(frozen=True)
class Output:
    stream: str  # "out" or "err"
    lines: list[str]


@dataclass(frozen=True)
class Death:
    text: str


class _Rank:
    """The caller's end of one rank process."""

    def __init__(self, number: int, pid: int, connection: Connection, folder: Path) -> None:
        self.number, self.pid, self.connection = number, pid, connection
        self._logs = {
            kind: log_file(folder, number, kind).open(encoding="utf-8", errors="replace")
            for kind in _LOGS
        }
        self._unfinished = {"out": "", "err": ""}

    def output(self, *, finished: bool) -> list[Event]:
        """Return the lines printed since the last call. One without an end waits for `finished`."""
        events: list[Event] = []
        for stream, start in self._unfinished.items():
            *lines, rest = (start + self.read(stream)).split("\n")
            if finished and rest:
                lines, rest = [*lines, rest], ""
            self._unfinished[stream] = rest
            if lines:
                events.append((self.number, Output(stream, lines)))
        return events

    def read(self, log: str) -> str:
        return self._logs[log].read()

    def current_stack(self) -> str:
        os.kill(self.pid, signal.SIGUSR1)
        stack, deadline = "", time.monotonic() + 5
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self.read("stack")
            if stack and not more:
                break
            stack += more
        # The frames below the task are ours, and those of the process that we were forked from.
        lines = stack.splitlines()
        return "\n".join(itertools.takewhile(lambda line: not _runs_task(line), lines))

    def close(self) -> None:
        self.connection.close()
        for log in self._logs.values():
            log.close()


def _runs_task(frame: str) -> bool:
    return "worker.py" in frame and frame.endswith(" in _run")


class LocalRanks:
    """Rank processes on this host. `_pool.Ranks` says what the methods do."""

    def __init__(self, *, fork: bool, clone_caller: bool = False) -> None:
        self._fork = fork
        self._folder = Path(tempfile.mkdtemp(prefix="mindspeed-mm-ranks-"))
        self._ranks: dict[int, _Rank] = {}
        self._learned: set[tuple[str, str | None]] = set()
        self._start_fork_server(clone_caller and fork and threading.active_count() == 1)

    @property
    def usable(self) -> bool:
        return not self._fork_server.closed

    @cached_property
    def _store(self) -> dist.TCPStore:
        return host_store()

    def prepare(self, count: int, surroundings: Surroundings) -> None:
        self.start(range(count), surroundings)

    def start(self, numbers: Iterable[int], surroundings: Surroundings) -> None:
        if self._fork and not self._learned.issuperset(surroundings.modules.items()):
            self._learned.update(surroundings.modules.items())
            if self._ask("learn", surroundings) > _WORTH_A_RESTART:
                self.stop()
        if wait([rank.connection for rank in self._ranks.values()], timeout=0):
            self.stop()  # one has died while idle
        for number in sorted(set(numbers) - self._ranks.keys()):
            for kind in _LOGS:
                log_file(self._folder, number, kind).write_bytes(b"")
            ours, theirs = Pipe()
            with theirs:
                pid = self._ask("start", number, not self._fork, handle=theirs.fileno())
            self._ranks[number] = _Rank(number, pid, ours, self._folder)

    def assign(self, task: Task, surroundings: Surroundings) -> None:
        for number in range(task.world_size):
            place = Place(surroundings, number, task.world_size, LOOPBACK, self._store.port)
            self.assign_one(number, task, place)

    def assign_one(self, number: int, task: Task, place: Place) -> None:
        self.verdicts(number)  # those of earlier tasks
        self.send(number, (task, place))

    def send(self, number: int, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` reports a death
            self._ranks[number].connection.send(message)

    def poll(self, numbers: Sequence[int], timeout: float) -> list[Event]:
        ranks = [self._ranks[number] for number in numbers]
        ready = wait([rank.connection for rank in ranks], timeout)
        events = []
        for rank in ranks:
            events += (
                self._receive(rank) if rank.connection in ready else rank.output(finished=False)
            )
        return events

    def stack(self, number: int) -> str:
        return self._ranks[number].current_stack()

    def verdicts(self, number: int) -> list[str]:
        return self._ranks[number].read("verdict").splitlines()

    def stop(self) -> list[Event]:
        return [event for rank in list(self._ranks.values()) for event in self._stop(rank)[1]]

    def close(self) -> None:
        if self.usable:
            self._fork_server.close()  # at which it ends the ranks, then itself
            self.stop()
            self._wait_for_fork_server()

    def _receive(self, rank: _Rank) -> list[Event]:
        try:
            message = rank.connection.recv()
        except (EOFError, ConnectionError):
            crash, verdicts = rank.read("stack"), self.verdicts(rank.number)
            code, output = self._stop(rank)
            text = "\n".join([*verdicts[-1:], describe_death(rank.number, code), crash])
            return [*output, (rank.number, Death(text.strip()))]
        return [*rank.output(finished=not isinstance(message, Request)), (rank.number, message)]

    def _stop(self, rank: _Rank) -> tuple[int, list[Event]]:
        """End a rank unless it has ended. Return its exit code and what it printed last."""
        del self._ranks[rank.number]
        with contextlib.closing(rank):
            code = self._ask("stop", rank.pid) if self.usable else 0
            return code, rank.output(finished=True)

    def _start_fork_server(self, clone: bool) -> None:
        self._fork_server, theirs = Pipe()
        self._wait_for_fork_server: Callable[[], object]
        if not clone:
            command = python_command("_fork_server", theirs.fileno(), self._folder)
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self._wait_for_fork_server = process.wait
        elif pid := os.fork():
            self._wait_for_fork_server = lambda: os.waitpid(pid, 0)
        else:
            self._fork_server.close()
            run_fork_server(theirs, self._folder)
        theirs.close()

    def _ask(self, request: str, *arguments: object, handle: int | None = None) -> Any:
        try:
            self._fork_server.send((request, arguments))
            if handle is not None:
                send_handle(self._fork_server, handle, 0)
            if not self._fork_server.poll(IMPORT_TIMEOUT):
                raise TimeoutError(f"no answer in {IMPORT_TIMEOUT:g} s")
            return self._fork_server.recv()
        except BaseException as error:
            self._fork_server.close()  # a late answer must not pass for that to the next request
            if isinstance(error, EOFError | OSError):
                raise RankError(f"The process that starts the ranks failed: {error!r}") from error
            raise
