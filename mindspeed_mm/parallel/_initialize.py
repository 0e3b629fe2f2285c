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
    """Select this rank's device, make the groups of a layout, and make its context current.

    It borrows a running process group, or starts one under torchrun or srun. Ranks left over are
    data parallel: rank = t + tp * (c + cp * (d + dp * p)).

    Args:
        tensor_model_parallel_size: how many ranks share each weight.
        context_parallel_size: how many ranks share each sequence.
        pipeline_model_parallel_size: how many stages to make groups for.
        sequence_parallel: whether TP ranks also share the tokens between layers.
        context_parallel_algo: "ulysses_cp_algo", "megatron_cp_algo" (ring) or "hybrid_cp_algo".
        ulysses_degree_in_cp: under the hybrid, how many consecutive CP ranks run Ulysses.
        params_dtype: the dtype of new layers' parameters.
        init_method_std: the standard deviation of new weights.
        require_reduced_gradients: whether an optimizer step raises if `reduce_gradients` was
            not called since the last backward pass.
        always_compare_inputs: whether every call checks that the ranks of a replica were given
            the same inputs, which waits for the device. Otherwise calls 1, 2, 4, 8, ... do.
        schedule: how layers trade time for memory.
        device: "npu", "cuda" or "cpu", with or without an index. Detected if None.
        backend: "hccl", "nccl" or "gloo". If None, that of a borrowed group, or of the device.
        timeout: how long a rank waits for the others, in seconds.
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
