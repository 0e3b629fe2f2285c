"""Jobs in which one rank goes missing. As a script: `programs.py [MISHAP STEP FOLDER]`."""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_mm import checkpoint
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.parallel.mesh import progress
from tests.training.helpers import build, loss_of, wrap

TIMEOUT = 3.0
LONG = 120.0  # a wait that must end at once has this timeout


def connect(timeout, **layout):
    """Start with the default timeout, which a busy machine may need, and shorten it afterwards."""
    parallel = initialize_model_parallel(**layout)
    return parallel if timeout is None else initialize_model_parallel(**layout, timeout=timeout)


def go_missing(mishap, parallel):
    if mishap == "pauses":
        signal.raise_signal(signal.SIGSTOP)
    elif mishap == "destroys":
        parallel.destroy()
    if mishap != "returns":
        time.sleep(LONG)


def train(mishap, step, folder, missing=2):
    """Take one good step. In the second, rank `missing` does not come to `step`."""
    layout = {"context_parallel_size": 3} if step in ("layer", "ring") else {}
    if step == "ring":
        layout["context_parallel_algo"] = "megatron_cp_algo"
    parallel = connect(TIMEOUT if mishap in ("pauses", "sleeps") else None, **layout)
    (Path(folder) / f"{os.getpid()}.pid").touch()
    model = build(parallel, depth=1)
    model = wrap(parallel, model, step if step in ("ddp", "fully_shard") else "plain")
    x, partition = torch.randn(2, 1, 12), parallel.partition(6)
    for number in range(2):
        if number and dist.get_rank() == missing:
            go_missing(mishap, parallel)
        elif step in ("layer", "ring"):
            model.blocks[0].attn(x, partition=partition)
        elif step == "save":
            checkpoint.save(Path(folder) / "checkpoint", model)
        elif step == "own":
            dist.all_reduce(x, group=parallel.dp_pg)
        else:
            loss_of(parallel, model).backward()
            parallel.reduce_gradients(model)


def pretend_to_be_nccl():
    """Have the monitor take gloo groups for a device's, whose waits the host does not notice."""
    real = progress._channels_of
    progress._channels_of = lambda group: [
        replace(channel, name=channel.name.replace("gloo", "nccl"), library="nccl")
        for channel in real(group)
    ]


def run_ahead(mishap):
    """Like a host that has queued a collective, and then waits for its device in `item()`."""
    pretend_to_be_nccl()
    parallel = connect(9.0 if mishap == "sleeps" else None)
    dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)
    if mishap == "finishes":
        time.sleep(2 * (1 - dist.get_rank()))
    elif dist.get_rank() == 1:
        go_missing(mishap, parallel)
    else:
        dist.all_reduce(torch.zeros(1), group=parallel.dp_pg, async_op=True)
        time.sleep(9.0 if mishap == "sleeps" else LONG)
        signal.raise_signal(signal.SIGKILL)  # the watchdog


def finish_in_turn():
    """A correct job, in which rank 0 leaves first. Without torchrun, the store leaves with it."""
    parallel = initialize_model_parallel()
    dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)
    if not (child := os.fork()):
        sys.exit()  # runs our exit handlers, which must leave the parent's groups alone
    os.waitpid(child, 0)
    dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)
    time.sleep(4 * dist.get_rank())


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else finish_in_turn()
