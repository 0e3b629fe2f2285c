"""The main loop of a rank process in the pool, which runs one task after another. Internal."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import forget_default_device
from mindspeed_mm.launching.environment import rank_environment
from mindspeed_mm.launching.failure import Failure
from mindspeed_mm.launching.teardown import leave_when_dismissed
from mindspeed_mm.parallel.mesh import liveness
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing.pytest_internals import drop_log_handlers

from ._coverage import Lines, Measurement
from ._fixtures import fixtures_torn_down
from ._logs import log_file
from ._warnings import Filter, RankWarning, recorded_warnings
from .caller import reaching_caller
from .process_state import ProcessState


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
class Assignment:
    """Where one rank runs a task."""

    state: ProcessState
    local_rank: int
    local_world_size: int
    store_host: str
    store_port: int


@dataclass
class Report:
    outcome: bytes | Failure = b""  # the pickled result
    warnings: list[RankWarning] = field(default_factory=list)
    coverage: Lines = field(default_factory=dict)


def main(connection: Connection, rank_number: str, log_folder: str) -> None:
    """Answer each task with a `Report`, until the caller hangs up."""
    rank, folder = int(rank_number), Path(log_folder)
    _redirect_output(rank, folder)
    verdicts = log_file(folder, rank, "verdict")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task, assignment = connection.recv()
            with _noting_waits(verdicts, task.timeout), reaching_caller(connection):
                report = _run(task, rank, assignment)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(report)
            if isinstance(report.outcome, Failure):
                # Closing the groups now would bury the cause under the peers' broken connections.
                connection.poll(None)
            leave_when_dismissed(connection)
            connection.send(None)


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
    def open_log(kind: str) -> int:
        return os.open(log_file(folder, rank, kind), os.O_WRONLY | os.O_APPEND)

    os.dup2(open_log("out"), 1)
    os.dup2(open_log("err"), 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", closefd=False)
    drop_log_handlers()
    stack = open_log("stack")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)


def _run(task: Task, rank: int, assignment: Assignment) -> Report:
    report = Report()
    try:
        assignment.state.enter()
        with contextlib.ExitStack() as stack:
            if task.coverage:
                stack.enter_context(task.coverage.measuring(report.coverage))
            assignment.state.import_modules()
            _join_group(task, rank, assignment)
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


def _join_group(task: Task, rank: int, assignment: Assignment) -> None:
    variables = rank_environment(rank, task.world_size)
    variables.update(
        LOCAL_RANK=str(assignment.local_rank), LOCAL_WORLD_SIZE=str(assignment.local_world_size)
    )
    if assignment.local_world_size < task.world_size:
        del variables["GLOO_SOCKET_IFNAME"]  # loopback does not reach the other hosts
    os.environ.update(variables)
    device = backends.select_device(task.device)
    # Later than the caller's deadline, at which the stacks are taken.
    timeout = timedelta(seconds=task.timeout + 30)
    client = dist.TCPStore(assignment.store_host, assignment.store_port, timeout=timeout)
    store = dist.PrefixStore(str(task.number), client)
    library = backends.collective_library(device)
    if library != "gloo":
        # Only gloo lets ranks share a device. All must choose alike, though hosts may differ.
        shares = assignment.local_rank >= backends.device_count(device.type)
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
