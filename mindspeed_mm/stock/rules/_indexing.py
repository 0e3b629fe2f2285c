"""Rules for operators that take a part of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel.partition import Partition, Span
from mindspeed_mm.stock.tensors.movement import fetch
from mindspeed_mm.stock.tensors.operands import full, note_edit
from mindspeed_mm.stock.tensors.tracked import Sharded, Tracked

from ._broadcasting import broadcast, matched
from ._table import Operator, dim_of, none_sharded, require, rule, sharded
from ._views import shape_after

_ALL = slice(None)


def narrowed(x: Sharded, span: Span) -> Sharded:
    """Return a view of some positions of the sharded dim. They stay on their ranks."""
    if span.size == x.length:
        return x.result(x.local, aliases=x.aliases)
    local = x.ownership.local_span(span, x.group.rank).of(x.local, x.sharded_dim)
    return x.result(local, ownership=x.ownership.sliced(span), aliases=x.aliases)


@rule("__getitem__")
def get_item(_: Operator, x: Tensor, index: Any) -> Tensor:
    x = sharded(x)
    entries, at = _entries(x, index)
    entry, entries[at] = entries[at], _ALL
    if isinstance(entry, int):
        require(-x.length <= entry < x.length)
        entries[at] = 0
        return _one_position(x, entry % x.length)[tuple(entries)]
    start, stop, step = entry.indices(x.length)
    require(step == 1)
    part = narrowed(x, Span(start, max(start, stop)))
    dim = sum(not isinstance(each, int) for each in entries[:at])
    return part.result(part.local[tuple(entries)], dim, aliases=x.aliases)


def _one_position(x: Sharded, position: int) -> Tracked:
    """Send one position, such as a class token, to all ranks."""
    wanted = ((Span(position, position + 1),),) * x.group.size
    parts = fetch(x.local, x.sharded_dim, x.ownership, wanted, x.group)
    return Tracked.around(torch.cat(parts, x.sharded_dim), x.dispatcher, x.aliases.relative())


def _entries(x: Sharded, index: Any) -> tuple[list[Any], int]:
    """Spell out an index of numbers, slices and None. Also return the sharded dim's entry."""
    entries = [_basic(each) for each in (index if isinstance(index, tuple) else (index,))]
    if ... not in entries:
        entries.append(...)
    missing = x.ndim - sum(each is not None and each is not ... for each in entries)
    require(missing >= 0 and entries.count(...) == 1)
    entries[entries.index(...) : entries.index(...) + 1] = [_ALL] * missing
    return entries, [i for i, each in enumerate(entries) if each is not None][x.sharded_dim]


def _basic(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    require(isinstance(entry, Integral) and not isinstance(entry, bool))
    return operator.index(entry)


@rule("__setitem__")
def set_item(func: Operator, x: Tensor, index: Any, value: Any) -> None:
    x = sharded(x)
    if isinstance(index, Tensor) and index.dtype == torch.bool and isinstance(value, int | float):
        require(index.shape == x.shape[: index.ndim])
        x.masked_fill_(index.reshape(*index.shape, *[1] * (x.ndim - index.ndim)), value)
        return
    entries, at = _entries(x, index)
    require(isinstance(entries[at], slice))
    part = sharded(get_item(func, x, index))
    part.local[...] = broadcast(value, part)
    note_edit(x)


@rule("narrow")
def narrow(func: Operator, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    shape_after(func, x := sharded(x), dim, start, length)
    start = operator.index(start) + (x.shape[dim] if start < 0 else 0)
    return x[(*[_ALL] * dim_of(x, dim), slice(start, start + length))]


@rule("select")
def select(func: Operator, x: Tensor, dim: int, index: int) -> Tensor:
    return get_item(func, x, (*[_ALL] * dim_of(x, dim), index))


@rule("unbind")
def unbind(func: Operator, x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    x = sharded(x)
    require((dim := dim_of(x, dim)) != x.sharded_dim)
    new_dim = x.sharded_dim - (dim < x.sharded_dim)
    return tuple(x.result(part, new_dim, aliases=x.aliases) for part in func(x.local, dim))


@rule("split split_with_sizes chunk tensor_split")
def split(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    x = sharded(x)
    if dim_of(x, args[1] if len(args) > 1 else kwargs.get("dim", 0)) != x.sharded_dim:
        return tuple(x.result(part, aliases=x.aliases) for part in func(x.local, *args, **kwargs))
    blanks: Sequence[Tensor] = func(torch.empty(x.shape, device="meta"), *args, **kwargs)
    partition = Partition(tuple(blank.shape[x.sharded_dim] for blank in blanks))
    require(partition.total == x.length)
    ownerships = [x.ownership.sliced(span) for span in partition.spans]
    if func in (torch.tensor_split, Tensor.tensor_split):  # only its parts may be edited in place
        return tuple(narrowed(x, span) for span in partition.spans)
    parts = x.local.split(
        [each.partition.sizes[x.group.rank] for each in ownerships], x.sharded_dim
    )
    return tuple(
        x.result(part, ownership=ownership, aliases=x.aliases)
        for part, ownership in zip(parts, ownerships, strict=True)
    )


@rule("index_select")
def index_select(func: Operator, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = sharded(x)
    require(dim_of(x, dim) != x.sharded_dim and none_sharded(index))
    return x.result(func(x.local, dim, full(index)))


@rule("gather")
def gather(func: Operator, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """It picks among each position's own elements, as a router does among its scores."""
    lead = sharded(x if isinstance(x, Sharded) else index)
    require(dim_of(x, dim) != lead.sharded_dim and x.ndim == index.ndim)
    x, index = (matched(each, lead.sharded_dim, lead) for each in (x, index))
    return lead.result(func(x, dim, index))


@rule("F.embedding")
def embedding(func: Operator, ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    counts_ids = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
    require(none_sharded(weight) and not counts_ids)
    return sharded(ids).result(func(sharded(ids).local, weight, **options))
