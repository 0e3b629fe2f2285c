"""The norm of gradients over all ranks, in float32 or wider. Internal."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel.exchanges.buckets import split_large
from mindspeed_mm.parallel.exchanges.collectives import all_reduce, all_reduce_max
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded, local_piece, local_spans
from mindspeed_mm.parallel.parameters.weights import Weight

# On an NPU, `_foreach_norm` casts its whole list before it starts. This many take 128 MiB then.
_ELEMENTS_AT_ONCE = 2**25


def statistics_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """Return float64 only where the user has chosen it: an NPU has none."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


class PieceNorms(NamedTuple):
    values: Tensor  # a vector whose norm is that of all pieces together
    pieces: list[int]  # the piece that each value belongs to


def piece_norms(
    pieces: Sequence[Tensor], order: float, dtype: torch.dtype, device: torch.device
) -> PieceNorms:
    norms, indices = [], []
    for batch in _batches(pieces, dtype):
        real = [part.abs() if part.is_complex() else part for _, part in batch]
        norms += [norm.to(device) for norm in torch._foreach_norm(real, order, dtype=dtype)]
        indices += [index for index, _ in batch]
    values = torch.stack(norms) if norms else torch.zeros(1, dtype=dtype, device=device)
    return PieceNorms(values, indices)


def _batches(pieces: Sequence[Tensor], dtype: torch.dtype) -> Iterator[list[tuple[int, Tensor]]]:
    """Yield lists of views that cover the pieces. Those that may be copied come in small lists."""
    ready: list[tuple[int, Tensor]] = []
    copied: list[tuple[int, Tensor]] = []
    for index, piece in enumerate(pieces):
        if piece.dtype == dtype and piece.is_contiguous():
            ready += [(index, piece)] if piece.numel() else []
        elif piece.numel():
            copied += [(index, part) for part in split_large(piece, _ELEMENTS_AT_ONCE)]
    if ready:
        yield ready
    batch: list[tuple[int, Tensor]] = []
    size = 0
    for index, part in copied:
        if size + part.numel() > _ELEMENTS_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append((index, part))
        size += part.numel()
    if batch:
        yield batch


def gradient_norm(
    weights: Sequence[Weight], order: float, groups: Groups, device: torch.device
) -> Tensor:
    """Return the norm that the averaged gradients would have on one device."""
    pieces = [piece for weight in weights for piece in _counted_here(weight, groups)]
    norms, _ = piece_norms(pieces, order, statistics_dtype(w.parameter for w in weights), device)
    if order == math.inf:
        # A maximum over ranks may lose a NaN, but not an infinity.
        return all_reduce_max(norms.max().nan_to_num(math.inf, math.inf), groups.stage)
    return all_reduce(norms.pow(order).sum(), groups.stage).pow(1 / order)


def _counted_here(weight: Weight, groups: Groups) -> list[Tensor]:
    """Return the parts of a gradient of which this rank holds the first copy."""
    grad, shard = weight.parameter.grad, weight.shard
    if grad is None or weight.copies(groups).rank or _is_replicated_by_fsdp(grad):
        return []
    piece = grad.coalesce().values() if grad.is_sparse else local_piece(grad)
    if shard is None or not shard.shared:
        return [piece]
    held = local_spans(grad)[shard.dim]
    return [run.local.within(held).of(piece, shard.dim) for run in shard.owned_runs]


def _is_replicated_by_fsdp(grad: Tensor) -> bool:
    """Say whether a hybrid mesh, which stock FSDP takes, has an earlier copy of this piece."""
    if not is_fully_sharded(grad):
        return False
    places = zip(grad.placements, grad.device_mesh.get_coordinate(), strict=True)  # type: ignore[attr-defined]
    return any(index and not placement.is_shard() for placement, index in places)
