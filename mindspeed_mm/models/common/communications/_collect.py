"""Give every rank a list of all ranks' tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.exchanges.collectives import all_gather
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same
from mindspeed_mm.parallel.mesh.group import Group

from ._collectives import group_of


def collect_tensors_across_ranks(
    tensor: Tensor | Sequence[Tensor | None],
    group: ProcessGroup | None = None,
    dynamic_shape: bool = True,
) -> list[Any]:
    """Return each rank's tensor, in rank order. Backward sums each gradient on its owner.

    All ranks of the group must call it.

    Args:
        tensor: this rank's tensor. For a list of them, the result has such a list for each entry.
            An entry may be None, if it is on all ranks.
        group: the ranks that take part. None means the default group.
        dynamic_shape: whether the shapes may differ between ranks. They are then gathered first,
            which waits for the device.
    """
    ranks = group_of(group)
    entries = [tensor] if isinstance(tensor, Tensor) else list(tensor)
    own = [None if x is None else list(x.shape) for x in entries]
    shapes = [own] * ranks.size
    if dynamic_shape and (first := next((x for x in entries if x is not None), None)) is not None:
        dtypes = {"dtypes": str([None if x is None else x.dtype for x in entries])}
        reports = gather_results(ranks, lambda: (own, dtypes), first.device)
        require_same(ranks, [facts for _, facts in reports], "Only the shapes may differ.")
        shapes = [each for each, _ in reports]
    collected = [_collect(x, each, ranks) for x, *each in zip(entries, *shapes, strict=True)]
    return collected[0] if isinstance(tensor, Tensor) else collected


def _collect(x: Tensor | None, shapes: Sequence[Any], group: Group) -> list[Tensor | None]:
    if x is None:
        return [None] * group.size
    sizes = tuple(math.prod(shape) for shape in shapes)
    pieces = all_gather(x.flatten(), 0, group, Partition(sizes)).split_with_sizes(sizes)
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
