"""Which boxes of a full tensor this rank holds.

It covers tensor parallelism, expert parallelism and FSDP2 alike.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded, local_piece, local_spans
from mindspeed_mm.parallel.parameters.shard import Shard
from mindspeed_mm.parallel.partition import Span


class Box(NamedTuple):
    """Values, and the index of their first corner in the full tensor."""

    corner: tuple[int, ...]
    values: Tensor

    def overlap(self, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
        """Return the view of the values that also lie in another box."""
        view = self.values
        for dim, (mine, start, size) in enumerate(zip(self.corner, corner, shape, strict=True)):
            view = (
                Span(start, start + size).within(Span(mine, mine + view.shape[dim])).of(view, dim)
            )
        return view

    def copy_from(self, source: Box) -> None:
        """Take over the values of another box, where the two meet."""
        target = self.overlap(source.corner, source.values.shape)
        if target.numel():
            target.copy_(source.overlap(self.corner, self.values.shape))


@dataclass(frozen=True, eq=False)
class Held:
    """One rank's part of a tensor. TP or EP shards it by `shard`, and FSDP2 may do so again."""

    tensor: Tensor
    shard: Shard | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape of the full tensor."""
        return self.shard.full_shape(self.tensor.shape) if self.shard else self.tensor.shape

    @property
    def is_sharded(self) -> bool:
        """Whether the tensor is sharded over several ranks. All ranks give the same answer."""
        return is_fully_sharded(self.tensor) or (
            self.shard is not None and self.shard.group.size > 1
        )

    def boxes(self, owned: bool = False) -> list[Box]:
        """Return views of what this rank holds.

        Args:
            owned: whether to leave rows that several TP ranks hold to the first of them. Two
                ranks' boxes are then equal or do not meet, however FSDP2 has sharded those rows.
        """
        return [box for box in self._boxes(owned) if box.values.numel()]

    def _boxes(self, owned: bool) -> Iterator[Box]:
        local = _local_box(self.tensor.detach())
        if self.shard is None:
            yield local
            return
        dim = self.shard.dim
        here = Span(local.corner[dim], local.corner[dim] + local.values.shape[dim])
        for run in self.shard.owned_runs if owned else self.shard.runs:
            start = run.full.start + here.within(run.local).start
            corner = (*local.corner[:dim], start, *local.corner[dim + 1 :])
            yield Box(corner, run.local.within(here).of(local.values, dim))

    @torch.no_grad()
    def fill(self, sources: Sequence[Box]) -> None:
        """Copy this rank's part out of boxes of the full tensor. Nothing else is read."""
        for box in self.boxes():
            for source in sources:
                box.copy_from(source)

    @torch.no_grad()
    def gather(self) -> Tensor:
        """Return the full tensor on every rank. A collective."""
        tensor: Any = self.tensor.detach()
        if is_fully_sharded(tensor):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
        return self.shard.gather(tensor) if self.shard else tensor

    def like(self, tensor: Tensor) -> Held:
        """Describe a tensor that is sharded like this one: a gradient, a moment or an average."""
        return Held(tensor, self.shard)


def _local_box(tensor: Tensor) -> Box:
    placements = getattr(tensor, "placements", ())
    if any(type(each).__name__ not in ("Shard", "Replicate") for each in placements):
        raise ValueError(
            f"A DTensor has the placements {placements}, but only Shard and Replicate are known. "
            "Redistribute it first."
        )
    return Box(tuple(span.start for span in local_spans(tensor)), local_piece(tensor))
