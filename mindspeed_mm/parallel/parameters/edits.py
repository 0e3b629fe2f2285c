"""Give all ranks what some of them wrote into their copies of a module's tensors.

Edits are found by checksum, since torch's version counter misses a write through `.data`.

Internal.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import is_persistent
from mindspeed_mm.parallel.exchanges.buckets import BUCKET_BYTES, split_large
from mindspeed_mm.parallel.mesh.agreement import all_reduce_, gather_results
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import ALONE, Groups

from .pieces import is_fully_sharded


@contextmanager
def sharing_edits(module: nn.Module, groups: Groups, device: torch.device) -> Iterator[set[str]]:
    """Make the ranks' copies equal again after the block. Then the result names those edited.

    A buffer counts if it is in the state dict and was equal on all ranks before.
    """
    hosts = ALONE if groups.stage_host.backend == "fake" else groups.stage_host
    forms, edited = _forms(module), set[str]()
    buffers = {name: (b.shape, b.dtype) for name, b in _saved_buffers(module).items()}

    def tensors() -> dict[str, Tensor]:
        now = _saved_buffers(module).items()
        kept = {name: b for name, b in now if buffers.get(name) == (b.shape, b.dtype)}
        return dict(module.named_parameters()) | kept

    before = {name: checksum(tensor) for name, tensor in tensors().items()}
    with _failing_together(hosts):
        yield edited

    def changes() -> dict[str, int]:
        _require_same_forms(forms, _forms(module))
        after = {name: checksum(tensor) for name, tensor in tensors().items()}
        return {name: value for name, value in after.items() if value != before[name]}

    by_rank, current, disputed = gather_results(hosts, changes), tensors(), []
    own_buffers = gather_results(
        hosts, lambda: {name: before[name] for name in buffers if name in current}
    )
    for name in sorted(set().union(*by_rank)):
        if name not in forms and len({each.get(name) for each in own_buffers}) > 1:
            continue
        edited.add(name)
        written = {rank: each[name] for rank, each in enumerate(by_rank) if name in each}
        if len(set(written.values())) > 1:
            disputed.append((name, hosts.ranks[min(written)]))
        elif len(written) == hosts.size:
            continue
        _broadcast_(current[name], min(written), groups.stage, device)
    if disputed:
        warnings.warn(
            f"The ranks wrote different values into {len(disputed)} tensor(s) inside "
            f"gathered_parameters, such as {disputed[0][0]}, for which all took those of rank "
            f"{disputed[0][1]}. Call set_random_seed with the same seed on all ranks before the "
            "block, or write on one rank only.",
            stacklevel=5,
        )


def checksum(tensor: Tensor) -> int:
    """Return a checksum of all values. It copies them to the host, a bounded part at a time."""
    total = 0
    if not tensor.is_meta and tensor.numel():
        for part in split_large(tensor.detach(), BUCKET_BYTES // tensor.itemsize):
            raw = part.cpu().contiguous().view(-1).view(torch.uint8)
            total = zlib.crc32(raw.numpy().data, total)
    return total


@contextmanager
def _failing_together(hosts: Group) -> Iterator[None]:
    """Raise on all ranks if the block raises on one.

    That rank tells the others but does not wait for them: they may be at a barrier in the block.
    """
    if hosts.size == 1:
        yield
        return
    failed = torch.tensor([-1], device="cpu")
    try:
        yield
    except Exception:
        failed.fill_(hosts.ranks[hosts.rank])
        dist.all_reduce(failed, dist.ReduceOp.MAX, hosts.process_group, async_op=True)
        raise
    all_reduce_(failed, hosts, dist.ReduceOp.MAX)
    if failed >= 0:
        raise RuntimeError(
            f"Rank {int(failed)} raised an error inside gathered_parameters, so no sharded "
            "parameter has changed. That rank's traceback gives the cause."
        )


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if is_persistent(module, name.rpartition(".")[2])
        and buffer.layout == torch.strided
        and not is_fully_sharded(buffer)
    }


def _forms(module: nn.Module) -> dict[str, Any]:
    """Return all that is not a value of each parameter, including what it is tied to."""
    first_names: dict[int, str] = {}
    return {
        name: (is_fully_sharded(p), p.shape, p.dtype, p.device, first_names.setdefault(id(p), name))
        for name, p in sorted(module.named_parameters(remove_duplicate=False))
    }


def _require_same_forms(before: dict[str, Any], after: dict[str, Any]) -> None:
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise RuntimeError(
            f"{changed[0]} was added, removed, tied, untied, resized, cast or moved inside "
            "gathered_parameters, where only values can change. Do that outside the block."
        )


@torch.no_grad()
def _broadcast_(tensor: Tensor, source: int, group: Group, device: torch.device) -> None:
    sent = tensor.detach().to(device).contiguous()
    # As int8, which every collective library takes.
    dist.broadcast(sent.view(-1).view(torch.int8), group.ranks[source], group.process_group)
    tensor.copy_(sent)
