"""Run one function to its end on new local ranks. Internal."""

import atexit
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from . import _job_rank
from ._multiprocessing_internals import dumps_for_child
from ._preloading import import_modules, imports_of
from .environment import LOOPBACK, host_store, rank_environment
from .failure import RankError, describe_death, failures_among, raise_first_failure
from .fork_server import ForkServer, can_fork_ranks
from .processes import DIED, RankProcesses

T = TypeVar("T")

_FAILURE_GRACE = 5.0  # seconds for the other ranks to report, and to answer their clients
_EXIT_GRACE = 10.0
_VERDICT_LIFE = 120.0  # seconds for which a rank's wait explains its death, by a watchdog

_kept_server: ForkServer | None = None


def run_job(
    function: Callable[..., T],
    args: tuple,
    world_size: int,
    preload: Sequence[str],
    shutdown_timeout: float,
) -> T:
    """Return rank 0's result of `function(*args)`. `cli.launcher.launch` documents the rest."""
    store = host_store()  # as torchrun's agent does
    with _caught_signals() as signals, _fork_server() as server:
        job = _Job(server, signals, shutdown_timeout)
        try:
            job.preload([*(name for x in (function, *args) for name in imports_of(x)), *preload])
            job.start(partial(function, *args), world_size, store.port)
            return job.result()
        finally:
            job.end()


@contextlib.contextmanager
def _fork_server() -> Iterator[ForkServer]:
    """A server that forks is kept for later jobs, which then need not import torch again."""
    global _kept_server
    if not can_fork_ranks():
        with contextlib.closing(ForkServer(fork=False)) as server:
            yield server
        return
    if _kept_server is None or not _kept_server.usable:
        _kept_server = ForkServer(fork=True)
        atexit.register(_kept_server.close)
    yield _kept_server


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list instead of acting on them."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in ((signal.SIGTERM, signal.SIGINT) if in_main else ())
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Job:
    def __init__(self, server: ForkServer, signals: list[int], shutdown_timeout: float) -> None:
        self._server = server
        self._processes = RankProcesses(server)
        self._signals = signals
        self._shutdown_timeout = shutdown_timeout
        self._outcomes: dict[int, Any] = {}  # a pickled result or a `Failure`
        self._dead: list[int] = []
        self._verdicts: dict[int, tuple[float, str]] = {}  # whom each rank has last waited for

    def preload(self, modules: list[str]) -> None:
        if self._server.forks:
            importer = partial(import_modules, list(sys.path), [_job_rank.__name__, *modules])
            try:
                self._server.preload(importer, self._exit_if_signalled)
            except RankError:
                self._exit_if_signalled()  # the signal may have ended the server too
                raise

    def start(self, call: Callable[[], object], world_size: int, port: int) -> None:
        common = {
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        messages = [
            dumps_for_child((call, {**os.environ, **rank_environment(rank, world_size), **common}))
            for rank in range(world_size)
        ]
        start_method = "forkserver" if self._server.forks else "spawn"  # for a rank's own children
        for rank in range(world_size):
            self._processes.start(rank, _job_rank.__name__, start_method)
        for rank, message in enumerate(messages):  # a long one waits until its rank is up
            self._processes.send(rank, message)

    def result(self) -> Any:
        self._watch()
        world_size, failures = len(self._processes.ranks), failures_among(self._outcomes)
        if len(self._outcomes) == world_size and not failures:
            return pickle.loads(self._outcomes[0])
        if self._dead or not failures:
            self._exit_if_signalled()
        if self._dead:  # whatever the others raised then is about their broken connections
            rank = self._dead[0]
            when, verdict = self._verdicts.get(rank, (0.0, ""))
            if verdict and time.monotonic() < when + _VERDICT_LIFE:
                raise RankError(verdict)
            raise RankError(describe_death(rank, self._processes.stop(rank, _EXIT_GRACE)))
        return raise_first_failure(self._outcomes, world_size)

    def end(self) -> None:
        """Let the ranks that have reported exit by themselves, and kill all others."""
        for rank in self._busy():
            self._processes.signal(rank, signal.SIGKILL)
        for rank in self._processes.ranks:
            self._processes.send(rank, "exit")
        deadline = time.monotonic() + _EXIT_GRACE
        for rank in self._processes.ranks:
            self._processes.stop(rank, deadline - time.monotonic())

    def _watch(self) -> None:
        """Wait until every rank has reported or died, or has had its time after a failure."""
        deadline, forwarded = float("inf"), False
        while time.monotonic() < deadline and len(self._signals) < 2 and (busy := self._busy()):
            if self._signals and not forwarded:
                forwarded = True
                deadline = min(deadline, time.monotonic() + self._shutdown_timeout)
                for rank in busy:
                    self._processes.signal(rank, self._signals[0])
            for rank, message in self._processes.receive(busy, timeout=0.1).items():
                if message is DIED:
                    self._dead.append(rank)
                elif isinstance(message, str):
                    self._verdicts[rank] = time.monotonic(), message
                else:
                    self._outcomes[rank] = message
            if self._dead or failures_among(self._outcomes):
                deadline = min(deadline, time.monotonic() + _FAILURE_GRACE)

    def _busy(self) -> list[int]:
        done = {*self._outcomes, *self._dead}
        return [rank for rank in self._processes.ranks if rank not in done]

    def _exit_if_signalled(self) -> None:
        if self._signals:
            raise SystemExit(128 + self._signals[0]) from None
