"""The ranks of a torchrun job, as the process of rank 0 drives them.

Each of torchrun's processes keeps its rank in a child process. torchrun ends the whole job when
one of its own processes dies, whereas a child that dies or hangs can be replaced.
"""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from mindspeed_mm.launching.environment import host_store
from mindspeed_mm.launching.failure import Failure, RankError
from mindspeed_mm.launching.fork_server import IMPORT_TIMEOUT, can_fork_ranks

from ._meeting import address_of_rank_0, has_other_hosts
from ._pickled_call import Changes, Surroundings
from ._processes import Event, LocalRanks
from .worker import Place, Report, Task

_ANSWER_TIMEOUT = 60.0
_POLL_INTERVAL = 0.02


@dataclass(frozen=True)
class Seat:
    """Where torchrun has put a process."""

    rank: int
    local_rank: int
    node: str
    host_name: str

    @classmethod
    def here(cls) -> "Seat":
        rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        return cls(rank, local_rank, os.environ["GROUP_RANK"], socket.gethostname())


class Keeper:
    """Keeps the rank of one of torchrun's processes. Rank 0 can ask for each public method."""

    def __init__(self) -> None:
        self._seat, self._start = Seat.here(), Surroundings.here()
        self._store_host = address_of_rank_0()
        self._ranks = LocalRanks(fork=can_fork_ranks(), clone_caller=True)
        self._cleanup = contextlib.ExitStack()

    def seat(self) -> Seat:
        return self._seat

    def prepare(self, changes: Changes, folders: list[Path]) -> None:
        """Start the rank. Of rank 0's temporary `folders`, make those that this host lacks."""
        for folder in folders:
            with contextlib.suppress(OSError):  # mostly, because it exists
                folder.mkdir(mode=0o700, parents=True)
                self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        if not self._ranks.usable:
            self._ranks = LocalRanks(fork=can_fork_ranks())
        self._ranks.start([self._seat.rank], self._start.with_changes(changes))

    def assign(self, task: Task, changes: Changes, local_world_size: int, store_port: int) -> None:
        surroundings, local_rank = self._start.with_changes(changes), self._seat.local_rank
        place = Place(surroundings, local_rank, local_world_size, self._store_host, store_port)
        self._ranks.assign_one(self._seat.rank, task, place)

    def send(self, message: object) -> None:
        self._ranks.send(self._seat.rank, message)

    def poll(self) -> tuple[list[Event], float]:
        """Return the news, and the time by this host's clock."""
        return self._ranks.poll([self._seat.rank], 0), time.monotonic()

    def stack(self) -> str:
        return self._ranks.stack(self._seat.rank)

    def verdicts(self) -> list[str]:
        return self._ranks.verdicts(self._seat.rank)

    def stop(self) -> list[Event]:
        return self._ranks.stop()

    def close(self) -> None:
        self._ranks.close()
        self._cleanup.close()

    def answer(self, request: str, arguments: tuple) -> Any:
        try:
            return getattr(self, request)(*arguments)
        except Exception as error:
            return Failure.of(error)


class Link:
    """Rank 0's connection to another of torchrun's processes, which answers each request."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self._connection = connection
        self._unanswered = 0
        self._name = f"rank {rank}"
        self._loss: str | None = None

    def ask(self, request: str, *arguments: object) -> None:
        self._transfer(self._connection.send, (request, arguments))
        self._unanswered += 1

    def answer(self, timeout: float | None = _ANSWER_TIMEOUT) -> Any:
        """Return the answer to the last request. Earlier ones may have been interrupted."""
        answer = None
        while self._unanswered or self._loss:
            if not self._loss and not self._connection.poll(timeout):
                self._lose(f"it gave no answer in {timeout:g} s")
            answer = self._transfer(self._connection.recv)
            self._unanswered -= 1
        if isinstance(answer, Failure):
            raise RankError(f"The process of {self._name} failed:\n{answer.traceback}")
        return answer

    def close(self) -> None:
        self._lose("it was dismissed")

    def _transfer(self, method: Callable[..., Any], *arguments: object) -> Any:
        if not self._loss:
            try:
                return method(*arguments)
            except (EOFError, OSError):
                self._lose("its process has ended, or its host is out of reach")
            except BaseException:
                self._lose("a message to it was interrupted")
                raise
        raise RankError(f"The job has lost {self._name}: {self._loss}. See torchrun's log there.")

    def _lose(self, cause: str) -> None:
        self._loss = self._loss or cause
        self._connection.close()


class JobRanks:
    """The ranks of the job. `_pool.Ranks` says what the methods do."""

    def __init__(
        self, own: Keeper, links: dict[int, Link], temporary_folders: Callable[[], list[Path]]
    ) -> None:
        self.usable = True
        self.calls = 0
        self._own, self._links = own, links
        self._temporary_folders = temporary_folders
        self._start = Surroundings.here()
        self._store = host_store(other_hosts=has_other_hosts())
        self.seats: list[Seat] = self._ask(dict.fromkeys(range(len(links) + 1), ()), "seat")
        self._told: dict[int, set[Path]] = {seat.rank: set() for seat in self.seats}

    def prepare(self, count: int, surroundings: Surroundings) -> None:
        __tracebackhide__ = True
        self.calls += 1
        if count > len(self.seats):
            pytest.skip(f"needs {count} ranks, and torchrun has started {len(self.seats)}")
        changes, folders = surroundings.changes_since(self._start), set(self._temporary_folders())
        requests = {rank: (changes, sorted(folders - self._told[rank])) for rank in range(count)}
        self._ask(requests, "prepare", IMPORT_TIMEOUT + _ANSWER_TIMEOUT)
        self._told.update(dict.fromkeys(requests, folders))

    def assign(self, task: Task, surroundings: Surroundings) -> None:
        changes = surroundings.changes_since(self._start)
        nodes = [seat.node for seat in self.seats[: task.world_size]]
        requests = {
            rank: (task, changes, nodes.count(node), self._store.port)
            for rank, node in enumerate(nodes)
        }
        self._ask(requests, "assign")

    def send(self, rank: int, message: object) -> None:
        self._ask({rank: (message,)}, "send")

    def poll(self, ranks: Sequence[int], timeout: float) -> list[Event]:
        time.sleep(min(timeout, _POLL_INTERVAL))
        events = []
        for news, their_time in self._ask(dict.fromkeys(ranks, ()), "poll"):
            events += news
            self._to_own_clock(news, time.monotonic() - their_time)
        return events

    def stack(self, rank: int) -> str:
        return self._ask({rank: ()}, "stack")[0]

    def verdicts(self, rank: int) -> list[str]:
        return self._ask({rank: ()}, "verdicts")[0]

    def stop(self) -> list[Event]:
        events = []
        for seat in self.seats:
            with contextlib.suppress(RankError):  # a rank ends with the process that keeps it
                events += self._ask({seat.rank: ()}, "stop")[0]
        return events

    def close(self) -> None:
        """End our own rank. The other processes end theirs when they are dismissed."""
        self.usable = False
        self._own.close()

    def _ask(
        self, requests: dict[int, tuple], name: str, timeout: float = _ANSWER_TIMEOUT
    ) -> list[Any]:
        """Have the keepers of some ranks work side by side. Return their answers in rank order."""
        others = sorted(requests.keys() - {0})
        for rank in others:
            self._links[rank].ask(name, *requests[rank])
        own = [getattr(self._own, name)(*requests[0])] if 0 in requests else []
        return own + [self._links[rank].answer(timeout) for rank in others]

    def _to_own_clock(self, events: Iterable[Event], offset: float) -> None:
        """Of several failures the earliest is raised, and each host counts from its own start."""
        for rank, message in events:
            far = self.seats[rank].node != self.seats[0].node
            if far and isinstance(message, Report) and isinstance(message.outcome, Failure):
                message.outcome = replace(message.outcome, time=message.outcome.time + offset)
