"""Run a program on local ranks, or on those that torchrun or srun has started."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from mindspeed_mm.launching.job import run_job
from mindspeed_mm.launching.teardown import leave_groups
from mindspeed_mm.parallel.mesh.slurm import adopt_slurm_task

__all__ = ["launch", "launched_world_size"]

T = TypeVar("T")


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

    The ranks find torchrun's variables, which point at loopback, and no process group yet. With one
    rank, the call is made in this process. The same holds in a job that torchrun or srun has
    started: every rank must then call `launch`, and gets its own result.

    The first exception on any rank is raised here, a few seconds later, when no rank is left.
    SIGTERM and SIGINT are passed on to every rank. A second signal kills the ranks.

    Args:
        function: a function at the top level of a module, or of a script with a `__main__` guard.
        *args: its arguments. They are pickled for each rank.
        world_size: the number of ranks to start. It is ignored in a job that is already running.
        preload: modules that `function` imports late, to be imported once instead of on each rank.
        shutdown_timeout: seconds that the ranks get to finish after a signal.

    Raises:
        RankError: if a rank has died, or if ranks have waited in vain for another. It names that
            rank, and where the others waited.
    """
    if world_size < 1:
        raise ValueError(f"There must be at least one rank, got world_size={world_size}.")
    if launched_world_size() is not None or world_size == 1:
        return _call_here(function, args)
    return run_job(function, args, world_size, preload, shutdown_timeout)


def _call_here(function: Callable[..., T], args: tuple) -> T:
    borrowed = dist.is_initialized()
    result = function(*args)
    if dist.is_initialized() and not borrowed:
        leave_groups()
    return result
