"""The ranks of a torchrun job, as the process of rank 0 drives them.

Each of torchrun's processes keeps its rank in a child process. torchrun ends the whole job when
one of its own processes dies, whereas a child that dies or hangs can be replaced.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from mindspeed_mm.launching.environment import host_store
from mindspeed_mm.launching.failure import Failure, RankError
from mindspeed_mm.launching.fork_server import IMPORT_TIMEOUT
from mindspeed_mm.testing.ranks.local import Event
from mindspeed_mm.testing.ranks.process_state import Surroundings
from mindspeed_mm.testing.ranks.worker import Report, Task

from ._peer import ANSWER_TIMEOUT, Link
from ._rendezvous import has_other_hosts
from ._supervisor import Keeper, Seat

_POLL_INTERVAL = 0.02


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
        self._ask(requests, "prepare", IMPORT_TIMEOUT + ANSWER_TIMEOUT)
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
        self, requests: dict[int, tuple], name: str, timeout: float = ANSWER_TIMEOUT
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
