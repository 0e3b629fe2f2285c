"""Check that a checkpoint of the layout under test loads in another layout."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from mindspeed_mm import checkpoint
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.liveness.diagnosis import name_ranks

from .check import Findings, NotApplicable
from .comparison import LIMITS, compare_shards, compare_tokens
from .job import Job
from .networks import LanguageModel
from .training import step


def resharding(job: Job, dtype: torch.dtype) -> Findings:
    if job.hosts.size == 1:
        raise NotApplicable("one rank has no other layout")
    with _shared_folder(job) as folder:
        before = job.context()
        network = LanguageModel.fitting(before)
        model = network.build(before, dtype)
        optimizer = _optimizer(before.fully_shard(model) if before.groups.dp_cp.size > 1 else model)
        step(before, network, model)
        optimizer.step()
        checkpoint.save(folder, model, optimizer)

        after = job.context_without_cp(_other_tp(before))
        model = network.module(after).to(dtype).to(after.device)
        optimizer = _optimizer(model)
        checkpoint.load(folder, model, optimizer, random_states=False)

    limit, gradients = LIMITS[dtype], network.expected(before).gradients
    momenta = compare_shards(
        model, "momentum", lambda p: optimizer.state[p]["momentum_buffer"], gradients, limit
    )
    weights = {name: x.to(dtype) for name, x in network.weights().items()}
    found = compare_shards(model, "value", lambda parameter: parameter, weights, 0.0)
    with torch.no_grad():
        _, outputs = network.forward(model, after)
        _, full_tensors = network.formula(network.weights(), after.dp_rank, after.tp_size)
    found += [
        compare_tokens(after, name, x, full_tensors[name], limit) for name, x in outputs.items()
    ]
    return {"output": found, "gradients": momenta}


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """After one step, the weights are still known bit for bit, and the state is the gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)


def _other_tp(parallel: ParallelContext) -> int:
    """Return the next larger size that the ranks allow, or else 1."""
    ranks = parallel.groups.stage.size
    return next((tp for tp in range(parallel.tp_size + 1, ranks + 1) if ranks % tp == 0), 1)


@contextmanager
def _shared_folder(job: Job) -> Iterator[Path]:
    """Yield a new folder that all ranks see. Each host may have a temporary folder of its own."""
    first = job.hosts.rank == 0
    # Not `job.hosts`: after an error, that group must have no message in flight.
    hosts = job.context().groups.stage_host

    def create() -> str | None:
        return tempfile.mkdtemp(prefix="mindspeed-mm-", dir=job.checkpoint_dir) if first else None

    folder = Path(gather_results(hosts, create)[0] or "").absolute()
    try:
        seen = gather_results(hosts, lambda: os.access(folder, os.W_OK))
        if blind := [rank for rank, sees in zip(hosts.ranks, seen, strict=True) if not sees]:
            problem = (
                f"{name_ranks(blind)} cannot write to the first rank's {folder.parent}; "
                "give --checkpoint-dir a folder that all hosts share"
            )
            raise NotApplicable(problem) if job.checkpoint_dir is None else OSError(problem)
        yield folder
    finally:
        if first:
            shutil.rmtree(folder, ignore_errors=True)  # on NFS, open files leave traces for a while
