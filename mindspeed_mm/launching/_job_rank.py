"""The life of one rank of a job: make the call, then report how it ended."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from mindspeed_mm.parallel.mesh import liveness

from ._multiprocessing_internals import loads_in_child, run_as_child
from .failure import Failure
from .teardown import leave_when_dismissed


def main(connection: Connection, start_method: str) -> int:
    os.setpgid(0, 0)  # the fork server can then kill this rank with all that it has started
    call, environment = loads_in_child(*connection.recv())
    return run_as_child(partial(_run, call, environment, connection), start_method)


def _run(call: Callable[[], object], environment: dict[str, str], connection: Connection) -> None:
    os.environ.update(environment)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(environment["WORLD_SIZE"])))
    lock = threading.Lock()

    def send(message: str | bytes | Failure) -> None:
        with lock:
            connection.send(message)

    liveness.listeners.append(send)
    try:
        result = call()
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
    leave_when_dismissed(connection)
