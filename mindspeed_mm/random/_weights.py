"""Initial weights that are the same in every layout, without any rank building a whole one."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from mindspeed_mm.parallel.partition import Partition, Span
from mindspeed_mm.parallel.sharding import Shard, shards_of
from mindspeed_mm.parallel.topology import ALONE
from mindspeed_mm.parallel.weights import local_piece, local_spans

from ._seeds import draw_seed

_TILE = 512


@torch.no_grad()
def init_normal_(module: nn.Module, name: str, std: float) -> None:
    """Fill what this rank stores of a matrix with its part of one whole normal draw."""
    weight, shard = getattr(module, name), shards_of(module).get(name)
    if weight.is_meta or is_fake(weight):
        return  # as in torch, nothing is drawn: a later reset gives the weights of an eager build
    shard = shard or Shard.of(0, [Partition(weight.shape[:1])], ALONE)
    seed, shape = draw_seed(), shard.whole_shape(weight.shape)
    stored = local_spans(weight)  # under FSDP, a part of the shard
    for run in shard.runs:
        block = run.local.within(stored[shard.dim]).of(local_piece(weight), shard.dim)
        in_whole = stored[shard.dim].within(run.local).shifted(run.whole.start)
        rows, columns = (in_whole if d == shard.dim else span for d, span in enumerate(stored))
        _fill_from_tiles(block, rows, columns, shape, seed, std)


def _fill_from_tiles(
    block: Tensor, rows: Span, columns: Span, shape: torch.Size, seed: int, std: float
) -> None:
    """Fill `block`, which lies at `rows` and `columns` of a matrix whose tiles have a seed each."""
    generator = torch.Generator()
    for down in _tiles(rows, shape[0]):
        for across in _tiles(columns, shape[1]):
            number = down.start // _TILE * shape[1] + across.start // _TILE
            generator.manual_seed(seed + number)
            tile = torch.empty(down.size, across.size, dtype=torch.float32, device="cpu")
            tile.normal_(std=std, generator=generator)
            wanted = columns.within(across).of(rows.within(down).of(tile, 0), 1)
            across.within(columns).of(down.within(rows).of(block, 0), 1).copy_(wanted)


def _tiles(span: Span, length: int) -> list[Span]:
    starts = range(span.start - span.start % _TILE, span.stop, _TILE)
    return [Span(start, min(start + _TILE, length)) for start in starts]
