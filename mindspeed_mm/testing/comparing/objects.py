"""Send Python objects between the ranks that run one check. Internal."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results

T = TypeVar("T")


def from_all_ranks(parallel: ParallelContext, value: Any) -> dict[int, Any]:
    group = parallel.groups.stage_host
    values = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(values, value, group.process_group)
    return dict(zip(group.ranks, values, strict=True))


def to_first_rank(parallel: ParallelContext, value: Any) -> list[Any]:
    """Return all ranks' values on the first rank, and nothing on the others."""
    group = parallel.groups.stage_host
    values = [value] * group.size if group.rank == 0 else None
    if group.size > 1:
        dist.gather_object(value, values, group.ranks[0], group.process_group)
    return values or []


def from_first_rank(parallel: ParallelContext, compute: Callable[[], T]) -> T:
    """Call `compute` on the first rank alone. Its result, or its error, is every rank's."""
    group = parallel.groups.stage_host
    message: list[Any] = [None]

    def on_each_rank() -> None:
        if group.rank == 0:
            message[0] = compute()

    gather_results(group, on_each_rank)
    if group.size > 1:
        dist.broadcast_object_list(message, group.ranks[0], group.process_group)
    return message[0]
