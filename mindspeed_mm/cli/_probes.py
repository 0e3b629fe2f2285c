"""Small collectives with known results, with which `doctor` checks a process group."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from mindspeed_mm.parallel.mesh.group import Group


def _all_reduce(group: Group, device: torch.device) -> bool:
    total = torch.tensor([group.rank + 1.0], device=device)
    dist.all_reduce(total, group=group.process_group)
    return total.item() == group.size * (group.size + 1) / 2


def _all_to_all(group: Group, device: torch.device) -> bool:
    """Rank r sends r copies of its number to each rank, so rank 0 sends nothing at all."""
    sizes = list(range(group.size))
    sent = torch.full([group.rank * group.size], float(group.rank), device=device)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [group.rank] * group.size, group.process_group)
    return received.tolist() == [rank for rank in sizes for _ in range(rank)]


def _pass_round_the_ring(group: Group, device: torch.device) -> bool:
    before, after = (group.ranks[(group.rank + step) % group.size] for step in (-1, 1))
    sent = torch.tensor([float(group.ranks[group.rank])], device=device)
    received = torch.empty_like(sent)
    operations = [
        dist.P2POp(dist.isend, sent, after, group.process_group),
        dist.P2POp(dist.irecv, received, before, group.process_group),
    ]
    for request in dist.batch_isend_irecv(operations):
        request.wait()
    return received.item() == before


PROBES: dict[str, Callable[[Group, torch.device], bool]] = {
    "all-reduce": _all_reduce,
    "uneven all-to-all": _all_to_all,
    "send and receive": _pass_round_the_ring,
}
