"""The caller's handle on running rank processes. Internal."""

import contextlib
import os
from collections.abc import Iterable
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from .fork_server import ForkServer

DIED = object()  # what `receive` gives for a rank whose connection has closed


class _Process(NamedTuple):
    pid: int
    connection: Connection


class RankProcesses:
    """Processes of one fork server, by rank, each with a connection to the caller."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._processes: dict[int, _Process] = {}

    @property
    def ranks(self) -> list[int]:
        """The ranks that have been started, but not yet stopped."""
        return list(self._processes)

    def start(self, rank: int, module: str, *arguments: object) -> None:
        """Start a process that calls the module's `main(connection, *arguments)`."""
        ours, theirs = Pipe()
        with theirs:
            self._processes[rank] = _Process(self._server.start(theirs, module, *arguments), ours)

    def send(self, rank: int, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a death
            self._processes[rank].connection.send(message)

    def receive(self, ranks: Iterable[int], timeout: float) -> dict[int, Any]:
        """Return the next message, or `DIED`, of each rank that has one within `timeout`."""
        connections = {rank: self._processes[rank].connection for rank in ranks}
        ready = wait(list(connections.values()), timeout)
        return {rank: _next_message(each) for rank, each in connections.items() if each in ready}

    def signal(self, rank: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._processes[rank].pid, number)

    def stop(self, rank: int, grace: float = 0.0) -> int:
        """Kill a rank unless it exits within `grace` seconds. Return its exit code."""
        pid, connection = self._processes.pop(rank)
        with connection:
            return self._server.stop(pid, grace)


def _next_message(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return DIED
