"""The ranks of a torchrun job, as the process of rank 0 drives them."""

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
from mindspeed_mm.testing.ranks.process_state import ProcessState
from mindspeed_mm.testing.ranks.worker import Report, Task

from ._peer import ANSWER_TIMEOUT, Peer
from ._rendezvous import has_other_hosts
from ._supervisor import ProcessInfo, RankSupervisor

_POLL_INTERVAL = 0.02


class JobRanks:
    """The ranks of the job. `pool.Ranks` says what the methods do."""

    def __init__(
        self,
        own: RankSupervisor,
        peers: dict[int, Peer],
        temporary_folders: Callable[[], list[Path]],
    ) -> None:
        self.usable = True
        self.calls = 0
        self._own, self._peers = own, peers
        self._temporary_folders = temporary_folders
        self._start = ProcessState.here()
        self._store = host_store(other_hosts=has_other_hosts())
        self.processes: list[ProcessInfo] = self._ask(
            dict.fromkeys(range(len(peers) + 1), ()), "info"
        )
        self._told: dict[int, set[Path]] = {info.rank: set() for info in self.processes}

    def prepare(self, count: int, state: ProcessState) -> None:
        __tracebackhide__ = True
        self.calls += 1
        if count > len(self.processes):
            pytest.skip(f"needs {count} ranks, and torchrun has started {len(self.processes)}")
        changes, folders = state.changes_since(self._start), set(self._temporary_folders())
        requests = {rank: (changes, sorted(folders - self._told[rank])) for rank in range(count)}
        self._ask(requests, "prepare", IMPORT_TIMEOUT + ANSWER_TIMEOUT)
        self._told.update(dict.fromkeys(requests, folders))

    def assign(self, task: Task, state: ProcessState) -> None:
        changes = state.changes_since(self._start)
        nodes = [info.node for info in self.processes[: task.world_size]]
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
        for info in self.processes:
            with contextlib.suppress(RankError):  # a rank ends with the process that keeps it
                events += self._ask({info.rank: ()}, "stop")[0]
        return events

    def close(self) -> None:
        """End our own rank. The other processes end theirs when they are dismissed."""
        self.usable = False
        self._own.close()

    def _ask(
        self, requests: dict[int, tuple], name: str, timeout: float = ANSWER_TIMEOUT
    ) -> list[Any]:
        """Have the supervisors of some ranks work at once. Return their answers in rank order."""
        others = sorted(requests.keys() - {0})
        for rank in others:
            self._peers[rank].ask(name, *requests[rank])
        own = [getattr(self._own, name)(*requests[0])] if 0 in requests else []
        return own + [self._peers[rank].answer(timeout) for rank in others]

    def _to_own_clock(self, events: Iterable[Event], offset: float) -> None:
        """Of several failures the earliest is raised, and each host counts from its own start."""
        for rank, message in events:
            far = self.processes[rank].node != self.processes[0].node
            if far and isinstance(message, Report) and isinstance(message.outcome, Failure):
                message.outcome = replace(message.outcome, time=message.outcome.time + offset)
