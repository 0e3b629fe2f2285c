"""The piece of a tensor that this rank stores under FSDP. A plain tensor is its own piece.

Internal.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mindspeed_mm.parallel.partition import Span

from .fsdp_internals import local_tensor


def is_fully_sharded(tensor: Tensor) -> bool:
    """Say whether this is a DTensor, without paying for the import of that class."""
    return hasattr(tensor, "device_mesh")


def local_piece(tensor: Any) -> Tensor:
    """Return the elements that this rank stores. Writing to them changes `tensor`."""
    return local_tensor(tensor) if is_fully_sharded(tensor) else tensor


def local_spans(tensor: Any) -> list[Span]:
    """Return where `local_piece(tensor)` lies along each dim of `tensor`."""
    spans = [Span(0, size) for size in tensor.shape]
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        if placement.is_shard():
            mesh, outer = tensor.device_mesh, spans[placement.dim]
            step = -(-outer.size // mesh.size(axis))
            chunk = Span(0, step).shifted(step * mesh.get_local_rank(axis))
            spans[placement.dim] = chunk.within(Span(0, outer.size)).shifted(outer.start)
    return spans


def cut_like(full: Tensor, tensor: Tensor) -> Tensor:
    """Return the view of `full` that corresponds to `local_piece(tensor)`."""
    return full[tuple(slice(*span) for span in local_spans(tensor))]
