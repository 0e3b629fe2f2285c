"""Keep the rank of one of torchrun's processes in a child process.

torchrun ends the whole job when one of its own processes dies, whereas a child that dies or hangs
can be replaced.
"""

import contextlib
import os
import shutil
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_mm.launching.failure import Failure
from mindspeed_mm.launching.fork_server import can_fork_ranks
from mindspeed_mm.testing.ranks.local import Event, LocalRanks
from mindspeed_mm.testing.ranks.process_state import ProcessState, StateChanges
from mindspeed_mm.testing.ranks.worker import Assignment, Task

from ._rendezvous import address_of_rank_0


@dataclass(frozen=True)
class ProcessInfo:
    """Where torchrun has put a process."""

    rank: int
    local_rank: int
    node: str
    host_name: str

    @classmethod
    def here(cls) -> "ProcessInfo":
        rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        return cls(rank, local_rank, os.environ["GROUP_RANK"], socket.gethostname())


class RankSupervisor:
    """Runs the rank of one of torchrun's processes. Rank 0 can ask for each public method."""

    def __init__(self) -> None:
        self._info, self._start = ProcessInfo.here(), ProcessState.here()
        self._store_host = address_of_rank_0()
        self._ranks = LocalRanks(fork=can_fork_ranks(), clone_caller=True)
        self._cleanup = contextlib.ExitStack()

    def info(self) -> ProcessInfo:
        return self._info

    def prepare(self, changes: StateChanges, folders: list[Path]) -> None:
        """Start the rank. Of rank 0's temporary `folders`, make those that this host lacks."""
        for folder in folders:
            with contextlib.suppress(OSError):  # mostly, because it exists
                folder.mkdir(mode=0o700, parents=True)
                self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        if not self._ranks.usable:
            self._ranks = LocalRanks(fork=can_fork_ranks())
        self._ranks.start([self._info.rank], self._start.with_changes(changes))

    def assign(
        self, task: Task, changes: StateChanges, local_world_size: int, store_port: int
    ) -> None:
        state, local_rank = self._start.with_changes(changes), self._info.local_rank
        assignment = Assignment(state, local_rank, local_world_size, self._store_host, store_port)
        self._ranks.assign_one(self._info.rank, task, assignment)

    def send(self, message: object) -> None:
        self._ranks.send(self._info.rank, message)

    def poll(self) -> tuple[list[Event], float]:
        """Return the new events, and the time by this host's clock."""
        return self._ranks.poll([self._info.rank], 0), time.monotonic()

    def stack(self) -> str:
        return self._ranks.stack(self._info.rank)

    def verdicts(self) -> list[str]:
        return self._ranks.verdicts(self._info.rank)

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
