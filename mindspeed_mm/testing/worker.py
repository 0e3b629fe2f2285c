"""The life of one rank process: run a task, report, clean up when told to, and wait for more.

Internal.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import forget_default_device, open_groups, reset_compiler
from mindspeed_mm.parallel.mesh import liveness
from mindspeed_mm.parallel.mesh.process_groups import disconnect
from mindspeed_mm.parallel.open_contexts import destroy_all, finish_all
from mindspeed_mm.parallel.parameters.fsdp_internals import forget_meshes
from mindspeed_mm.random import set_random_seed

from ._caller import reaching_caller
from ._coverage import Lines, Measurement
from ._fixtures import fixtures_torn_down
from ._pickled_call import Surroundings
from ._pytest_internals import drop_log_handlers
from ._warnings import Filter, RankWarning, recorded_warnings
from .failure import Failure

LOOPBACK = "127.0.0.1"
_LINGER = 1.0  # seconds for which a rank that has returned keeps its connections


@dataclass(frozen=True)
class Task:
    call: bytes  # a pickled function of no arguments
    world_size: int
    device: str | torch.device | None
    number: int  # keeps this task's keys in the store apart from earlier ones
    timeout: float
    warning_filters: list[Filter]
    coverage: Measurement | None


@dataclass(frozen=True)
class Place:
    """Where one rank runs a task."""

    surroundings: Surroundings
    local_rank: int
    local_world_size: int
    store_host: str
    store_port: int


@dataclass
class Report:
    outcome: bytes | Failure = b""  # the pickled result
    warnings: list[RankWarning] = field(default_factory=list)
    coverage: Lines = field(default_factory=dict)


def log_file(folder: Path, rank: int, kind: str) -> Path:
    """Where a rank writes its "out", "err" or "stack", or the "verdict" on whom it waits for."""
    return folder / f"rank{rank}.{kind}"


def serve(connection: Connection, rank: int, folder: Path) -> None:
    """Answer each task with a `Report`, until the caller hangs up."""
    _redirect_output(rank, folder)
    verdicts = log_file(folder, rank, "verdict")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task, place = connection.recv()
            with _noting_waits(verdicts, task.timeout), reaching_caller(connection):
                report = _run(task, rank, place)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(report)
            if isinstance(report.outcome, Failure):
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
    drop_log_handlers()
    stack = opened("stack")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)


def _run(task: Task, rank: int, place: Place) -> Report:
    report = Report()
    try:
        place.surroundings.enter()
        with contextlib.ExitStack() as observers:
            if task.coverage:
                observers.enter_context(task.coverage.measuring(report.coverage))
            place.surroundings.import_modules()
            _join_group(task, rank, place)
            _reset_torch()
            sys.argv[1:] = []  # pytest's own, if we are a copy of its process
            with recorded_warnings(task.warning_filters, report.warnings), fixtures_torn_down():
                call = pickle.loads(task.call)
                set_random_seed(0)
                result = call()
        report.outcome = cloudpickle.dumps(result)
        liveness.leave_all("has returned")
    except BaseException as error:  # pytest's skip and fail are no Exceptions
        report.outcome = Failure.of(error)
    return report


def listen(*, other_hosts: bool = False) -> socket.socket:
    """Listen at a port that the system picks: on loopback, unless other hosts must reach it."""
    if other_hosts and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("" if other_hosts else LOOPBACK, 0))


def host_store(*, other_hosts: bool = False) -> dist.TCPStore:
    """Start a store for ranks to meet at, on a port that is never free in between.

    Left to itself, a `TCPStore` listens on every interface.
    """
    listener = listen(other_hosts=other_hosts)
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


def _join_group(task: Task, rank: int, place: Place) -> None:
    variables = rank_environment(rank, task.world_size)
    variables.update(LOCAL_RANK=str(place.local_rank), LOCAL_WORLD_SIZE=str(place.local_world_size))
    if place.local_world_size < task.world_size:
        del variables["GLOO_SOCKET_IFNAME"]  # loopback does not reach the other hosts
    os.environ.update(variables)
    device = backends.select_device(task.device)
    # Later than the caller's deadline, at which the stacks are taken.
    timeout = timedelta(seconds=task.timeout + 30)
    client = dist.TCPStore(place.store_host, place.store_port, timeout=timeout)
    store = dist.PrefixStore(str(task.number), client)
    library = backends.collective_library(device)
    if library != "gloo":
        # Only gloo lets ranks share a device. All must choose alike, though hosts may differ.
        shares = place.local_rank >= backends.device_count(device.type)
        store.set(f"library {rank}", "gloo" if shares else library)
        if b"gloo" in store.multi_get([f"library {each}" for each in range(task.world_size)]):
            library = "gloo"
    dist.init_process_group(
        library, store=store, rank=rank, world_size=task.world_size, timeout=timeout
    )
    barrier()  # or a quick task could close the group while a peer still connects


def barrier() -> None:
    """On an accelerator, torch warns that it takes the current device, which is what we want."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"barrier\(\): using the device|No device id is provided")
        dist.barrier()


def _reset_torch() -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    forget_default_device()
    torch.set_grad_enabled(True)
    torch.use_deterministic_algorithms(False)
    backends.forbid_fallback(None)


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
    reset_compiler()


def main(handle: str, rank: str, folder: str) -> None:
    serve(Connection(int(handle)), int(rank), Path(folder))
