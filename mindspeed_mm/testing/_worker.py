"""The life of one rank process: run a task, report, clean up when told to, and wait for more."""

import contextlib
import faulthandler
import os
import pickle
import random
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from ._parcel import Surroundings


@dataclass(frozen=True)
class Task:
    call: bytes  # a pickled function of no arguments
    surroundings: Surroundings
    world_size: int
    store: Path
    timeout: float


@dataclass(frozen=True)
class Failure:
    time: float
    traceback: str
    exception: bytes | None  # None if it cannot be pickled


def log_file(folder: Path, rank: int, kind: str) -> Path:
    """Where a rank writes its "out", "err" or "stack"."""
    return folder / f"rank{rank}.{kind}"


def serve(connection: Connection, rank: int, folder: Path) -> None:
    """Answer each task with its pickled result or a `Failure`, until the caller hangs up."""
    _redirect_output(rank, folder)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            outcome = _run(connection.recv(), rank)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(outcome)
            # Groups stay open until every rank is through. Closing them now would bury the
            # first cause of a failure under the peers' broken connections.
            connection.recv()
            _leave_groups()
            connection.send(None)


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
        return cloudpickle.dumps(call())
    except BaseException as error:  # pytest's skip and fail are no Exceptions
        return Failure(time.monotonic(), _format(error), _pickled(error))


def _format(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _pickled(error: BaseException) -> bytes | None:
    pytest = sys.modules.get("pytest")
    if pytest is not None:
        # These cannot be pickled, so the caller raises them anew.
        for outcome in (pytest.skip, pytest.xfail):
            if isinstance(error, outcome.Exception):
                return cloudpickle.dumps(_Call(outcome, error.msg))
    try:
        data = cloudpickle.dumps(error)
        return data if str(pickle.loads(data)) == str(error) else None
    except Exception:
        return None


class _Call:
    """Unpickling this calls `function(argument)`."""

    def __init__(self, function: object, argument: object) -> None:
        self.reduced = (function, (argument,))

    def __reduce__(self) -> tuple:
        return self.reduced


def _join_group(task: Task, rank: int) -> None:
    size = str(task.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(task.store), task.world_size),
        rank=rank,
        world_size=task.world_size,
        # Later than the caller's deadline, at which the stacks are taken.
        timeout=timedelta(seconds=task.timeout + 30),
    )
    dist.barrier()  # or a quick task could close the group while a peer still connects


def _reset_torch() -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    torch.use_deterministic_algorithms(False)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def _leave_groups() -> None:
    if context := sys.modules.get("mindspeed_mm.parallel.context"):
        context.destroy_all()
    if dist.is_initialized():
        dist.destroy_process_group()
    # Both caches refer to groups by name, and the next task uses the same names for others.
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
    if "torch._dynamo" in sys.modules and any(torch._dynamo.utils.counters.values()):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()


def main(handle: str, rank: str, folder: str) -> None:
    serve(Connection(int(handle)), int(rank), Path(folder))
