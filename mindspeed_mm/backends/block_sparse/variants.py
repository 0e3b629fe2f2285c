"""Make a block mask from another, by moving tokens or by hiding further keys. Internal."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends.torch_internals import not_compiled

from .regridding import Regridded, regrid, valid_everywhere
from .table import FULL, HIDDEN, PARTIAL, BlockTable, Kinds, MaskMod, table_of

_MOST_KEPT = 4  # of one mask, since the borders of documents change with every batch


class _Variant(NamedTuple):
    """What all layers share of a derived mask. Its `mask_mod` is built anew from the caller's."""

    table: BlockTable
    mod_suffices: bool
    tensor: Tensor


@not_compiled
def reordered(mask: BlockMask, positions: Tensor, batch: int = 1) -> BlockMask:
    """Return the mask of self-attention within groups of the tokens.

    Args:
        positions: [groups, n] on the CPU, the old place of each new token. -1 is padding.
        batch: the number of samples. The new batch has all of them for one group after another.
    """
    table, order = table_of(mask), positions.numpy()
    groups, length = order.shape

    def build() -> _Variant:
        with_padding = np.pad(table.kinds, [(0, 0), (0, 0), (0, 1), (0, 1)])
        height, width = size = table.block_size
        by_group = [regrid(with_padding, old // height, old // width, size) for old in order]
        samples = batch if groups > 1 else len(table.kinds)
        least, most = (
            np.concatenate([np.broadcast_to(x, (samples, *x.shape[1:])) for x in kinds])
            for kinds in zip(*by_group, strict=True)
        )
        blocks = Regridded(least, most)
        return _variant(table, blocks, blocks.kinds, (length, length), order.ravel())

    variant, old_mod = _kept(mask, (order.shape, order.tobytes(), batch), build)
    places = variant.tensor

    def in_new_order(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        group = sample // batch if groups > 1 else 0
        sample = sample - group * batch
        query, key = places[group * length + query], places[group * length + key]
        is_real = (query >= 0) & (key >= 0)
        return is_real & old_mod(sample, head, query.clamp(min=0), key.clamp(min=0))

    return variant.table.as_block_mask(in_new_order)


def limited(
    mask: BlockMask, name: Hashable, find_spans: Callable[[], NDArray[Any]]
) -> tuple[BlockTable, MaskMod]:
    """Let each query see only those of its keys that lie in one span.

    Args:
        name: is equal for equal spans.
        find_spans: returns [2, sq], the start and the stop for each query. Neither ever falls.
    """
    table = table_of(mask)

    def build() -> _Variant:
        spans = find_spans()
        kinds = np.minimum(table.kinds, kinds_of_spans(spans, table.lengths[1], table.block_size))
        return _variant(table, Regridded(table.kinds, table.kinds), kinds, table.lengths, spans)

    variant, old_mod = _kept(mask, name, build)
    starts, stops = variant.tensor

    def within_span(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_within = (key >= starts[query]) & (key < stops[query])
        return is_within & old_mod(sample, head, query, key)

    return variant.table, within_span


def block_ends(length: int, size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the first and the last position of each block."""
    firsts = np.arange(0, length, size)
    return firsts, np.minimum(firsts + size, length) - 1


def kinds_where(sees_some: NDArray[np.bool_], sees_all: NDArray[np.bool_]) -> Kinds:
    hidden, partial, full = map(np.uint8, (HIDDEN, PARTIAL, FULL))
    return np.where(sees_some, np.where(sees_all, full, partial), hidden)


def kinds_of_spans(spans: NDArray[Any], sk: int, block_size: tuple[int, int]) -> Kinds:
    """Map [2, ..., sq], as for `limited`, to [..., query blocks, key blocks]."""
    (top, bottom), (left, right) = map(block_ends, (spans.shape[-1], sk), block_size)
    starts, stops = spans[..., None]
    sees_some = (starts[..., top, :] <= right) & (stops[..., bottom, :] > left)
    return kinds_where(sees_some, (starts[..., bottom, :] <= left) & (stops[..., top, :] > right))


def _variant(
    old: BlockTable, overlaps: Regridded, kinds: Kinds, lengths: tuple[int, int], values: Any
) -> _Variant:
    table = BlockTable(kinds, old.block_size, lengths, old.device)
    return _Variant(table, overlaps.mod_suffices(kinds), table.on_device(values))


def _kept(
    mask: BlockMask, key: Hashable, build: Callable[[], _Variant]
) -> tuple[_Variant, MaskMod]:
    """Return a variant, and a form of the old `mask_mod` that holds in its partial blocks."""
    table = table_of(mask)
    variant = table.variants[key] = table.variants.pop(key, None) or build()
    if len(table.variants) > _MOST_KEPT:
        del table.variants[next(iter(table.variants))]
    if variant.mod_suffices:
        return variant, mask.mask_mod
    return variant, valid_everywhere(mask.mask_mod, table)
