"""Programs for the launcher's tests. As a script: `programs.py NAME FOLDER`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.launcher import launch


def sum_of_ranks(offset):
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total.item(), os.environ["MASTER_ADDR"]


def put_from_a_thread(queue):
    threading.Timer(0.5, queue.put, [os.environ["RANK"]]).start()


def sign_in(folder):
    dist.init_process_group("gloo")
    (Path(folder) / f"{os.getpid()}.pid").touch()
    dist.barrier()


def last_rank_raises(folder):
    sign_in(folder)
    if dist.get_rank() == dist.get_world_size() - 1:
        raise ValueError("no such width: 7")
    dist.barrier()


def last_rank_dies(folder):
    sign_in(folder)
    if dist.get_rank() == dist.get_world_size() - 1:
        signal.raise_signal(signal.SIGKILL)
    time.sleep(600)


def finish_when_asked(folder):
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    sign_in(folder)
    while not asked.wait(0.05):
        pass
    dist.barrier()
    (Path(folder) / f"{dist.get_rank()}.finished").touch()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with one_line_errors("program"):
        launch(globals()[sys.argv[1]], sys.argv[2], world_size=2)
