"""Initial weights that are the same in every layout, without any rank building a full one.

Internal.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import is_fake
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.parameters.pieces import local_piece, local_spans
from mindspeed_mm.parallel.parameters.shard import Shard, shards_of
from mindspeed_mm.parallel.partition import Partition, Span

from .deferred import fill_or_defer
from .seeds import draw_seed

_TILE = 512
_TILES_IN_A_PIECE = 64  # 64 MiB in float32, for one copy to the device


def init_normal_(module: nn.Module, name: str, std: float) -> None:
    """Fill what this rank stores of a matrix, or of a stack of them, with its part of one draw."""
    weight, shard = getattr(module, name), shards_of(module).get(name)
    if weight.is_meta or is_fake(weight):
        return  # as in torch, nothing is drawn: a later reset gives the weights of an eager build
    shard = shard or Shard.of(0, [Partition(weight.shape[:1])], ALONE)
    matrix = _NormalMatrix(shard.full_shape(weight.shape)[-2:], weight.dtype, draw_seed(), std)
    fill_or_defer(weight, partial(_fill, shard, matrix))


@torch.no_grad()
def _fill(shard: Shard, matrix: _NormalMatrix, weight: Tensor) -> None:
    dim, stored = shard.dim, local_spans(weight)  # under FSDP, a part of the shard
    for run in shard.runs:
        block = run.local.within(stored[dim]).of(local_piece(weight), dim)
        in_full = stored[dim].within(run.local).shifted(run.full.start)
        *stack, rows, columns = (in_full if d == dim else span for d, span in enumerate(stored))
        if not stack:
            matrix.write(block, rows, columns)
            continue
        for index, entry in enumerate(block, stack[0].start):
            matrix.in_stack(index).write(entry, rows, columns)


class _NormalMatrix(NamedTuple):
    """A full matrix whose tiles have a seed each. The host draws them, whatever the device."""

    shape: torch.Size
    dtype: torch.dtype
    seed: int
    std: float

    def in_stack(self, index: int) -> _NormalMatrix:
        """Return the matrix whose seeds follow those of `index` such matrices."""
        height, width = self.shape
        return self._replace(seed=self.seed + index * (height // _TILE + 1) * width)

    def write(self, block: Tensor, rows: Span, columns: Span) -> None:
        """Fill `block` with these rows and columns."""
        for down, across in _pieces(rows, columns):
            target = across.within(columns).of(down.within(rows).of(block, 0), 1)
            target.copy_(self._draw(down, across).to(block.dtype))

    def _draw(self, rows: Span, columns: Span) -> Tensor:
        piece = torch.empty(rows.size, columns.size, dtype=self.dtype, device="cpu")
        generator, (height, width) = torch.Generator(), self.shape
        for down, across in product(_tiles(rows, height), _tiles(columns, width)):
            generator.manual_seed(self.seed + down.start // _TILE * width + across.start // _TILE)
            tile = torch.empty(down.size, across.size, dtype=torch.float32, device="cpu")
            tile.normal_(std=self.std, generator=generator)
            wanted = columns.within(across).of(rows.within(down).of(tile, 0), 1)
            across.within(columns).of(down.within(rows).of(piece, 0), 1).copy_(wanted)
        return piece


def _tiles(span: Span, length: int) -> list[Span]:
    starts = range(span.start - span.start % _TILE, span.stop, _TILE)
    return [Span(start, min(start + _TILE, length)) for start in starts]


def _pieces(rows: Span, columns: Span) -> list[tuple[Span, Span]]:
    """Split a block along the borders of tiles, into whole rows where those fit a piece."""
    if not rows.size or not columns.size:
        return []
    wide = min(len(_tiles(columns, columns.stop)), _TILES_IN_A_PIECE)
    return list(product(_slices(rows, _TILES_IN_A_PIECE // wide), _slices(columns, wide)))


def _slices(span: Span, tiles: int) -> list[Span]:
    starts = range(span.start - span.start % _TILE, span.stop, tiles * _TILE)
    return [Span(max(start, span.start), min(start + tiles * _TILE, span.stop)) for start in starts]
