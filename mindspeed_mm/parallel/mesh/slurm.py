"""Make the tasks of an `srun` the ranks of one job, by giving each torchrun's variables.

Internal.
"""

from __future__ import annotations

import os
import re

import torch.distributed as dist

_PORTS = range(20000, 30000)  # below those that Linux hands out by itself


def adopt_slurm_task() -> None:
    """Under `srun`, set those of torchrun's variables that are missing. Elsewhere, do nothing."""
    # SLURM_NTASKS would not do: an sbatch script has it too, and is a single process.
    size = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if size == "1" or _is_interactive():
        return
    rank = _slurm("PROCID")
    if dist.is_initialized():
        given = str(dist.get_rank()), str(dist.get_world_size())
    else:
        given = os.environ.get("RANK", rank), os.environ.get("WORLD_SIZE", size)
    if given != (rank, size):
        if dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            return  # a launcher inside the task has started this process
        raise ValueError(
            f"srun started this process as task {rank} of {size}, but RANK and WORLD_SIZE make it "
            f"rank {given[0]} of {given[1]}. Unset both, or set both for each task."
        )
    found = {} if "LOCAL_RANK" in os.environ else {"LOCAL_RANK": _slurm("LOCALID")}
    if not dist.is_initialized():
        found |= {
            "RANK": rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _host_of_first_task(),
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_port_of_step()),
        }
    os.environ.update(found)


def _is_interactive() -> bool:
    """`srun --pty bash` gives a shell to one task. The others will never join it."""
    return "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))


def _host_of_first_task() -> str:
    if _slurm("STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    nodes = _slurm("STEP_NODELIST")  # such as "rack[1-2]n[07-09,12],spare"
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if _slurm("PROCID") == "0" and _slurm("NODEID") != "0":
        raise ValueError(
            f"The other tasks will look for task 0 on {first}, the first of {nodes}, but srun has "
            "put it elsewhere. Set MASTER_ADDR to the host of task 0."
        )
    return first


def _port_of_step() -> int:
    """Steps of one job may share a node, and so may jobs with neighbouring numbers."""
    return _PORTS[(101 * int(_slurm("JOB_ID")) + int(_slurm("STEP_ID"))) % len(_PORTS)]


def _slurm(name: str) -> str:
    if not (value := os.environ.get(f"SLURM_{name}")):
        raise ValueError(
            f"srun started {os.environ['SLURM_STEP_NUM_TASKS']} tasks, but this one lacks "
            f"SLURM_{name}. Pass SLURM's variables on to it, or set RANK, LOCAL_RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT yourself."
        )
    return value
