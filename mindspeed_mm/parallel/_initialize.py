"""The call that starts a job's parallelism."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from mindspeed_mm import backends

from .context import ParallelContext
from .mesh.rendezvous import start_process_group
from .mesh.slurm import adopt_slurm_task
from .open_contexts import destroy_all, make_current
from .settings import DEFAULT_TIMEOUT, Schedule, Settings, as_timeout


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    context_parallel_size: int = 1,
    *,
    pipeline_model_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    sequence_parallel: bool = True,
    context_parallel_algo: str = "ulysses_cp_algo",
    ulysses_degree_in_cp: int | None = None,
    params_dtype: torch.dtype = torch.float32,
    init_method_std: float = 0.02,
    require_reduced_gradients: bool = True,
    always_compare_inputs: bool = False,
    schedule: Schedule | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> ParallelContext:
    """Set up this rank for a parallel layout, and return its `ParallelContext`.

    All ranks must call it with the same settings, before they build a model. It selects the device,
    makes the process groups, and makes the context current. It uses the default process group if
    there is one. Otherwise it starts one under torchrun or srun, and elsewhere the job has one
    rank.

    The ranks that are left over form data-parallel replicas. TP ranks are neighbours: `rank =
    tp_rank + tp * (cp_rank + cp * (dp_rank + dp * pp_rank))`.

    Args:
        tensor_model_parallel_size: Over how many ranks each weight is sharded (TP).
        context_parallel_size: Over how many ranks each sequence is sharded (CP).
        pipeline_model_parallel_size: For how many pipeline stages to make groups. The package has
            no pipeline schedule of its own.
        expert_model_parallel_size: Over how many consecutive ranks the experts of a mixture are
            sharded (EP). It adds no ranks, and must divide TP x CP x DP.
        sequence_parallel: Whether the tokens between layers are also sharded over the TP ranks.
        context_parallel_algo: How attention works across the CP ranks: "ulysses_cp_algo"
            (all-to-all), "megatron_cp_algo" (ring) or "hybrid_cp_algo" (both).
        ulysses_degree_in_cp: Under "hybrid_cp_algo", how many consecutive CP ranks run Ulysses. It
            must divide `context_parallel_size`.
        params_dtype: The dtype of new layers' parameters.
        init_method_std: The standard deviation of new weights.
        require_reduced_gradients: Whether an optimizer step raises if `reduce_gradients` was not
            called since the last backward pass.
        always_compare_inputs: Whether every call checks that the ranks of a replica were given the
            same inputs, which waits for the device. Otherwise only calls 1, 2, 4, 8, ... do.
        schedule: How layers trade time for memory. The default is `Schedule()`.
        device: "npu", "cuda" or "cpu", with or without an index. None detects it.
        backend: "hccl", "nccl" or "gloo". The default is that of a running process group, or else
            that of the device.
        timeout: How long a rank waits for the others. A number means seconds.
    """
    settings = Settings(
        tensor_model_parallel_size,
        context_parallel_size,
        pipeline_model_parallel_size,
        sequence_parallel,
        context_parallel_algo,
        ulysses_degree_in_cp,
        params_dtype,
        init_method_std,
        expert_model_parallel_size=expert_model_parallel_size,
        require_reduced_gradients=require_reduced_gradients,
        always_compare_inputs=always_compare_inputs,
        schedule=schedule or Schedule(),
    )
    adopt_slurm_task()
    context = ParallelContext(settings, backends.select_device(device))
    timeout = as_timeout(timeout)
    if not dist.is_initialized():
        settings.check(int(os.environ.get("WORLD_SIZE", "1")))
        if "WORLD_SIZE" in os.environ:
            _start_world(backend or backends.collective_library(context.device), timeout)
            context._owns_world = True
    elif backend is None and context.device.type == "cpu" and "ccl" in dist.get_backend():
        backend = "gloo"
    if dist.is_initialized():
        context._connect(None, backend, timeout)
    make_current(context)
    return context


def _start_world(backend: str, timeout: timedelta) -> None:
    start_process_group(backend, timeout)
    atexit.register(destroy_all)
