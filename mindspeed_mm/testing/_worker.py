"""The life of one rank process: run a task, report, clean up when told to, and wait for more."""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.parallel import liveness
from mindspeed_mm.parallel.context import destroy_all, finish_all
from mindspeed_mm.parallel.fsdp_internals import forget_meshes
from mindspeed_mm.parallel.process_groups import disconnect, open_groups
from mindspeed_mm.random import set_random_seed

from ._failure import Failure
from ._parcel import Surroundings

LOOPBACK = "127.0.0.1"
_LINGER = 1.0  # seconds for which a rank that has returned keeps its connections


@dataclass(frozen=True)
class Task:
    call: bytes  # a pickled function of no arguments
    surroundings: Surroundings
    world_size: int
    device: str | torch.device | None
    store_port: int
    number: int  # keeps this task's keys in the store apart from earlier ones
    timeout: float


def log_file(folder: Path, rank: int, kind: str) -> Path:
    """Where a rank writes its "out", "err" or "stack", or the "verdict" on whom it waits for."""
    return folder / f"rank{rank}.{kind}"


def serve(connection: Connection, rank: int, folder: Path) -> None:
    """Answer each task with its pickled result or a `Failure`, until the caller hangs up."""
    _redirect_output(rank, folder)
    verdicts = log_file(folder, rank, "verdict")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv()
            with _noting_waits(verdicts, task.timeout):
                outcome = _run(task, rank)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(outcome)
            if isinstance(outcome, Failure):
                # Closing the groups now would bury the cause under the peers' broken connections.
                connection.poll(None)
            leave_when_dismissed(connection)
            connection.send(None)


def leave_when_dismissed(connection: Connection) -> None:
    """Leave the groups once every rank is through, or soon: another may be waiting for this one."""
    connection.poll(_LINGER)  # a peer may still be connecting to a group that we have just made
    leave_groups()
    connection.recv()


@contextlib.contextmanager
def _noting_waits(file: Path, timeout: float) -> Iterator[None]:
    """Write down whom this rank waits for when the time is up, or before a watchdog ends it."""

    def note(verdict: str | None) -> None:
        with file.open("a", encoding="utf-8") as log:
            log.write(f"{verdict or ''}\n")

    timer = threading.Timer(timeout, lambda: note(liveness.what_is_awaited()))
    liveness.listeners.append(note)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        liveness.listeners.remove(note)


def _redirect_output(rank: int, folder: Path) -> None:
    def opened(kind: str) -> int:
        return os.open(log_file(folder, rank, kind), os.O_WRONLY | os.O_APPEND)

    os.dup2(opened("out"), 1)
    os.dup2(opened("err"), 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", closefd=False)
    stack = opened("stack")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)


def _run(task: Task, rank: int) -> bytes | Failure:
    try:
        task.surroundings.enter()
        task.surroundings.import_modules()
        _join_group(task, rank)
        call = pickle.loads(task.call)
        _reset_torch()
        sys.argv[1:] = []  # pytest's own, if we are a copy of its process
        result = cloudpickle.dumps(call())
        liveness.leave_all("has returned")
        return result
    except BaseException as error:  # pytest's skip and fail are no Exceptions
        return Failure.of(error)


def host_store() -> dist.TCPStore:
    """Start a store for local ranks to meet at, on a port that is never free in between.

    Left to itself, a `TCPStore` listens on every interface.
    """
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    store.set(liveness.HOSTED_APART, "")
    return store


def rank_environment(rank: int, world_size: int) -> dict[str, str]:
    """torchrun's variables for a job on one host, with gloo kept to loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback),
    }


def _join_group(task: Task, rank: int) -> None:
    os.environ.update(rank_environment(rank, task.world_size))
    device = backends.select_device(task.device)
    # Only gloo lets ranks share a device.
    shared = backends.device_count(device.type) < task.world_size
    # Later than the caller's deadline, at which the stacks are taken.
    timeout = timedelta(seconds=task.timeout + 30)
    store = dist.TCPStore(LOOPBACK, task.store_port, timeout=timeout)
    dist.init_process_group(
        "gloo" if shared else backends.collective_library(device),
        store=dist.PrefixStore(str(task.number), store),
        rank=rank,
        world_size=task.world_size,
        timeout=timeout,
    )
    dist.barrier()  # or a quick task could close the group while a peer still connects


def _reset_torch() -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.9's get_default_device raises
    torch.set_grad_enabled(True)
    torch.use_deterministic_algorithms(False)
    backends.forbid_fallback(None)
    set_random_seed(0)


def leave_groups() -> None:
    finish_all()
    # Closing a gloo group waits out a poll, and so does freeing it. Both are done side by side.
    references = [[group] for group in open_groups()]
    with ThreadPoolExecutor(max(len(references), 1)) as threads:
        list(threads.map(disconnect, open_groups()))  # the program may still refer to its own
        destroy_all()
        if dist.is_initialized():
            dist.destroy_process_group()
        threads.map(list.clear, references)
    # Both caches refer to groups by name, and the next task uses the same names for others.
    forget_meshes()
    if "torch._dynamo" in sys.modules and any(torch._dynamo.utils.counters.values()):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()


def main(handle: str, rank: str, folder: str) -> None:
    serve(Connection(int(handle)), int(rank), Path(folder))
