"""Average many tensors with few collectives. Internal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.liveness import raise_if_rank_is_missing

BUCKET_BYTES = 32 * 2**20


def split_large(tensor: Tensor, elements: int) -> Iterator[Tensor]:
    """Yield views of at most `elements`: whole rows, or parts of each row if one is too large."""
    if tensor.numel() <= elements:
        yield tensor
    elif rows := elements // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from split_large(row, elements)


def fill_buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Group the indices of tensors that can be sent together. Empty tensors are left out."""
    filling: dict[tuple, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.numel():
            continue
        kind = (tensor.dtype, tensor.device)
        members, size = filling.get(kind, ([], 0))
        if members and size + tensor.nbytes > BUCKET_BYTES:
            yield members
            members, size = [], 0
        members.append(index)
        filling[kind] = members, size + tensor.nbytes
    yield from (members for members, _ in filling.values())


class Average:
    """The mean over a group of copies of some tensors, while it is in flight."""

    def __init__(self, tensors: Sequence[Tensor], group: Group, device: torch.device) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(device)
        # Dividing first keeps a float16 sum in range.
        self._work = dist.all_reduce(
            flat.div_(group.size), group=group.process_group, async_op=True
        )
        pieces = flat.split([tensor.numel() for tensor in tensors])
        self._means = [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]

    def wait(self) -> list[Tensor]:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise_if_rank_is_missing(error, "all-reduce")
            raise
        return self._means


def average_(tensors: Sequence[Tensor], group: Group, device: torch.device) -> None:
    """Replace each tensor by its mean over the group. Filling a bucket overlaps sending one."""
    in_flight: list[tuple[list[Tensor], Average]] = []

    def receive() -> None:
        targets, average = in_flight.pop(0)
        for target, mean in zip(targets, average.wait(), strict=True):
            target.copy_(mean)

    parts = [part for t in tensors for part in split_large(t, 2 * BUCKET_BYTES // t.itemsize)]
    for bucket in fill_buckets(parts):
        members = [parts[index] for index in bucket]
        in_flight.append((members, Average(members, group, device)))
        if len(in_flight) > 1:
            receive()
    if in_flight:
        receive()
