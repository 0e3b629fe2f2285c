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
    return run_job(function, args, world_size, preload, shutdown_timeout)


def _call_here(function: Callable[..., T], args: tuple) -> T:
    borrowed = dist.is_initialized()
    result = function(*args)
    if dist.is_initialized() and not borrowed:
        leave_groups()
    return result
