"""Run a program on local ranks, or on those that torchrun or srun has started."""

import contextlib
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_mm.launching.failure import (
    Failure,
    RankError,
    describe_death,
    failures_among,
    raise_first_failure,
)
from mindspeed_mm.parallel.mesh import liveness
from mindspeed_mm.parallel.mesh.slurm import adopt_slurm_task
from mindspeed_mm.testing.pool import can_fork_ranks
from mindspeed_mm.testing.worker import (
    LOOPBACK,
    host_store,
    leave_groups,
    leave_when_dismissed,
    rank_environment,
)

__all__ = ["launch", "launched_world_size"]

T = TypeVar("T")

_FAILURE_GRACE = 5.0  # seconds for the other ranks to report, and to answer their clients
_EXIT_GRACE = 10.0
_VERDICT_LIFE = 120.0  # seconds for which a rank's wait explains its death, by a watchdog


def launched_world_size() -> int | None:
    """Return the size of the job that this process is a rank of, or None outside of any."""
    adopt_slurm_task()
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def launch(
    function: Callable[..., T],
    *args: Any,
    world_size: int,
    preload: Sequence[str] = (),
    shutdown_timeout: float = 60.0,
) -> T:
    """Call `function(*args)` on `world_size` local ranks, and return the result of rank 0.

    The ranks find torchrun's variables, pointing at loopback, and no process group yet. With one
    rank the call is made in this process. So it is under torchrun or srun, whose size then holds.

    The first exception on any rank is raised here, a few seconds later and with no rank left. If
    ranks have waited in vain for another, a `RankError` names that one and where they waited.
    SIGTERM and SIGINT are passed on to every rank. A second signal kills them.

    Args:
        function: defined at the top of a module, or of a script with a `__main__` guard.
        preload: modules that `function` imports late, to be imported once instead of on each rank.
        shutdown_timeout: seconds that the ranks get to finish after a signal.
    """
    if world_size < 1:
        raise ValueError(f"There must be at least one rank, got world_size={world_size}.")
    if launched_world_size() is not None or world_size == 1:
        return _call_here(function, args)
    store = host_store()  # as torchrun's agent does
    with _caught_signals() as signals:
        job = _Job(signals, shutdown_timeout)
        try:
            job.start(function, args, world_size, store.port, preload)
            return job.result()
        except (EOFError, BrokenPipeError):
            if signals:  # it also reached the fork server, which was still importing
                raise SystemExit(128 + signals[0]) from None
            raise
        finally:
            job.end()


def _call_here(function: Callable[..., T], args: tuple) -> T:
    borrowed = dist.is_initialized()
    result = function(*args)
    if dist.is_initialized() and not borrowed:
        leave_groups()
    return result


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


@dataclass
class _Rank:
    process: BaseProcess
    connection: Connection

    def signal(self, number: int) -> None:
        assert self.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)


class _Job:
    def __init__(self, signals: list[int], shutdown_timeout: float) -> None:
        self._signals = signals
        self._shutdown_timeout = shutdown_timeout
        self._ranks: list[_Rank] = []
        self._outcomes: dict[int, Any] = {}
        self._dead: list[int] = []
        self._verdicts: dict[int, tuple[float, str]] = {}  # whom each rank has last waited for

    def start(
        self, function: Callable, args: tuple, size: int, port: int, preload: Sequence[str]
    ) -> None:
        context: Any = multiprocessing.get_context("forkserver" if can_fork_ranks() else "spawn")
        imports = [name for each in (function, *args) for name in _imports_of(each)]
        context.set_forkserver_preload([__name__, *imports, *preload])
        for rank in range(size):
            environment = {
                **os.environ,
                **rank_environment(rank, size),
                "MASTER_ADDR": LOOPBACK,
                "MASTER_PORT": str(port),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
            }
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_rank, args=(function, args, environment, theirs))
                process.start()
            self._ranks.append(_Rank(process, ours))

    def result(self) -> Any:
        self._watch()
        finished = len(self._outcomes) == len(self._ranks) and not failures_among(self._outcomes)
        if finished:
            return pickle.loads(self._outcomes[0])
        if self._signals and (self._dead or not failures_among(self._outcomes)):
            raise SystemExit(128 + self._signals[0])
        if self._dead:  # whatever the others raised then is about their broken connections
            when, verdict = self._verdicts.get(self._dead[0], (0.0, ""))
            if verdict and time.monotonic() < when + _VERDICT_LIFE:
                raise RankError(verdict)
            process = self._ranks[self._dead[0]].process
            process.join(_EXIT_GRACE)
            raise RankError(describe_death(self._dead[0], process.exitcode or 0))
        return raise_first_failure(self._outcomes, len(self._ranks))

    def end(self) -> None:
        """Let the ranks that have reported exit by themselves, and kill all others."""
        for number, rank in enumerate(self._ranks):
            if number not in self._outcomes and number not in self._dead:
                rank.signal(signal.SIGKILL)
            with contextlib.suppress(OSError):
                rank.connection.send("exit")
        deadline = time.monotonic() + _EXIT_GRACE
        for rank in self._ranks:
            rank.process.join(max(0, deadline - time.monotonic()))
            rank.process.kill()
            rank.process.join()
            rank.connection.close()

    def _watch(self) -> None:
        """Wait until every rank has reported or died, or has had its time after a mishap."""
        deadline, forwarded = float("inf"), False
        while time.monotonic() < deadline and len(self._signals) < 2 and (busy := self._busy()):
            if self._signals and not forwarded:
                forwarded = True
                deadline = min(deadline, time.monotonic() + self._shutdown_timeout)
                for number in busy.values():
                    self._ranks[number].signal(self._signals[0])
            ready = wait(list(busy), timeout=0.1)
            for connection, number in busy.items():
                if connection in ready:
                    self._receive(number)
            if self._dead or failures_among(self._outcomes):
                deadline = min(deadline, time.monotonic() + _FAILURE_GRACE)

    def _busy(self) -> dict[Connection, int]:
        done = {*self._outcomes, *self._dead}
        return {rank.connection: n for n, rank in enumerate(self._ranks) if n not in done}

    def _receive(self, number: int) -> None:
        try:
            message = self._ranks[number].connection.recv()
        except (EOFError, ConnectionError):
            self._dead.append(number)
            return
        if isinstance(message, str):
            self._verdicts[number] = time.monotonic(), message
        else:
            self._outcomes[number] = message


def _imports_of(function: object) -> list[str]:
    """Name the modules that the function's module or script took its names from."""
    values = getattr(function, "__globals__", {}).values()
    definitions = [value for value in values if inspect.isclass(value) or inspect.isroutine(value)]
    names = {value.__name__ for value in values if inspect.ismodule(value)}
    names |= {getattr(value, "__module__", "") for value in definitions}
    return sorted((names & sys.modules.keys()) - {"__main__"})


def _rank(function: Callable, args: tuple, environment: dict[str, str], link: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C then reaches the launcher alone, which passes it on once
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(environment["WORLD_SIZE"])))
    lock = threading.Lock()

    def send(message: str | bytes | Failure) -> None:
        with lock:
            link.send(message)

    liveness.listeners.append(send)
    try:
        result = function(*args)
        outcome = pickle.dumps(result if environment["RANK"] == "0" else None)
    except BaseException as error:
        sys.stdout.flush()
        send(Failure.of(error))
        liveness.leave_all("has stopped")
        os._exit(1)  # closes our connections at once, so that the peers stop waiting
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    sys.stdout.flush()
    liveness.leave_all("has returned")
    send(outcome)
    leave_when_dismissed(link)


def _die_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os.killpg(0, signal.SIGKILL)
