"""The pool's ranks on this host. Internal."""

import contextlib
import signal
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mindspeed_mm.launching.environment import LOOPBACK, host_store
from mindspeed_mm.launching.failure import describe_death
from mindspeed_mm.launching.fork_server import ForkServer
from mindspeed_mm.launching.processes import DIED, RankProcesses

from . import worker
from ._logs import RankLogs
from .caller import Request
from .process_state import ProcessState
from .worker import Assignment, Task

_WORTH_A_RESTART = 0.2  # seconds of importing that cost each rank more than being forked again

Event = tuple[int, Any]  # a rank, and its `Output`, its `Death` or a message that it has sent


@dataclass(frozen=True)
class Death:
    text: str


class LocalRanks:
    """Workers on this host, each with its logs. `pool.Ranks` says what the methods do."""

    def __init__(self, *, fork: bool, clone_caller: bool = False) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="mindspeed-mm-ranks-"))
        self._server = ForkServer(fork=fork, clone_caller=clone_caller, folder=self._folder)
        self._processes = RankProcesses(self._server)
        self._logs: dict[int, RankLogs] = {}
        self._preloaded: set[tuple[str, str | None]] = set()

    @property
    def usable(self) -> bool:
        return self._server.usable

    @cached_property
    def _store(self) -> dist.TCPStore:
        return host_store()

    def prepare(self, count: int, state: ProcessState) -> None:
        self.start(range(count), state)

    def start(self, ranks: Iterable[int], state: ProcessState) -> None:
        if self._server.forks and not self._preloaded.issuperset(state.modules.items()):
            self._preloaded.update(state.modules.items())
            if self._server.preload(state.enter_and_import) > _WORTH_A_RESTART:
                self.stop()
        if self._processes.receive(self._processes.ranks, timeout=0):
            self.stop()  # one has died while idle
        for rank in sorted(set(ranks) - set(self._processes.ranks)):
            self._logs[rank] = RankLogs(self._folder, rank)
            self._processes.start(rank, worker.__name__, rank, self._folder)

    def assign(self, task: Task, state: ProcessState) -> None:
        for rank in range(task.world_size):
            assignment = Assignment(state, rank, task.world_size, LOOPBACK, self._store.port)
            self.assign_one(rank, task, assignment)

    def assign_one(self, rank: int, task: Task, assignment: Assignment) -> None:
        self.verdicts(rank)  # those of earlier tasks
        self.send(rank, (task, assignment))

    def send(self, rank: int, message: object) -> None:
        self._processes.send(rank, message)

    def poll(self, ranks: Sequence[int], timeout: float) -> list[Event]:
        messages, events = self._processes.receive(ranks, timeout), []
        for rank in ranks:
            if rank not in messages:
                events += self._output(rank, finished=False)
            elif (message := messages[rank]) is DIED:
                events += self._report_death(rank)
            else:
                events += self._output(rank, finished=not isinstance(message, Request))
                events.append((rank, message))
        return events

    def stack(self, rank: int) -> str:
        self._processes.signal(rank, signal.SIGUSR1)
        return self._logs[rank].wait_for_stack()

    def verdicts(self, rank: int) -> list[str]:
        return self._logs[rank].read("verdict").splitlines()

    def stop(self) -> list[Event]:
        return [event for rank in self._processes.ranks for event in self._stop(rank)[1]]

    def close(self) -> None:
        if self.usable:
            self._server.close()
            self.stop()

    def _output(self, rank: int, *, finished: bool) -> list[Event]:
        return [(rank, output) for output in self._logs[rank].output(finished=finished)]

    def _report_death(self, rank: int) -> list[Event]:
        crash, verdicts = self._logs[rank].read("stack"), self.verdicts(rank)
        code, output = self._stop(rank)
        text = "\n".join([*verdicts[-1:], describe_death(rank, code), crash])
        return [*output, (rank, Death(text.strip()))]

    def _stop(self, rank: int) -> tuple[int, list[Event]]:
        """End a rank unless it has ended. Return its exit code and what it printed last."""
        with contextlib.closing(self._logs[rank]):
            return self._processes.stop(rank), self._output(rank, finished=True)
