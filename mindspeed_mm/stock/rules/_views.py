"""Rules for operators that arrange the same elements in another shape."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.stock.tensors.movement import reshard
from mindspeed_mm.stock.tensors.operands import view_or_copy
from mindspeed_mm.stock.tensors.ownership import Ownership, remembered
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._table import NoRule, Operator, dim_of, require, rule, sharded

Shape = Sequence[int]


def shape_after(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> torch.Size:
    """Return the shape of a view of the full tensor. A bad argument raises on all ranks."""
    options = {name: _as_numbers(value) for name, value in kwargs.items()}
    return func(torch.empty(x.shape, device="meta"), *_as_numbers(args), **options).shape


def _as_numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_numbers(each) for each in value]
    require(not isinstance(value, torch.dtype))
    return operator.index(value) if isinstance(value, Tensor) else value


@rule("view reshape flatten unflatten squeeze unsqueeze ravel")
def reshape(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x = sharded(x)
    shape = shape_after(func, x, *args, **kwargs)
    require(shape.numel())
    dim, ownership, needed = _follow(x.shape, x.sharded_dim, x.ownership, shape)
    local = reshard(x.local, x.sharded_dim, x.ownership, needed, x.group)
    local = local.reshape(*shape[:dim], ownership.partition.sizes[x.group.rank], *shape[dim + 1 :])
    # Splitting dims is a view whatever the strides. Merging them may copy, here or on one device.
    if needed is x.ownership and set(_strides(x.shape)) <= {*_strides(shape), shape.numel()}:
        return x.result(local, dim, ownership, x.aliases)
    return view_or_copy(x, local, dim, ownership)


@remembered
def _follow(old: Shape, dim: int, held: Ownership, new: Shape) -> tuple[int, Ownership, Ownership]:
    """Return the new sharded dim, its ownership, and the ownership that the old dim needs first."""
    stride, strides = _strides(old)[dim], _strides(new)
    extent = stride * held.length

    def unlikeness(i: int) -> tuple[bool, ...]:
        starts, ends = strides[i] * new[i] == extent, strides[i] == stride
        return not (starts and ends), new[i] == 1, not starts, not ends

    for i in sorted(range(len(new)), key=unlikeness):
        if (ownership := held.reshaped(stride, new[i], strides[i])) is not None:
            return i, ownership, held
    # The dim is split, as tokens are into frames, and a rank's border lies within a part.
    parts = [i for i, s in enumerate(strides) if s % stride == 0 and extent % (s * new[i]) == 0]
    if not parts:
        raise NoRule
    i = max(parts, key=lambda i: min(new[i], held.ranks))
    ownership = Ownership.balanced(new[i], held.ranks)
    return (
        i,
        ownership,
        ownership.scaled(strides[i] // stride).tiled(extent // (strides[i] * new[i])),
    )


def _strides(shape: Shape) -> list[int]:
    return list(accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


@rule("view_as reshape_as expand_as")
def shaped_as(func: Operator, x: Tensor, other: Tensor) -> Tensor:
    return getattr(x, func.__name__.removesuffix("_as"))(other.shape)


@rule("transpose permute movedim moveaxis swapaxes swapdims t Tensor.T Tensor.mT")
def permute(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x = sharded(x)
    marked = torch.empty([1 + (dim == x.sharded_dim) for dim in range(x.ndim)], device="meta")
    dim = func(marked, *args, **kwargs).shape.index(2)
    return x.result(func(x.local, *args, **kwargs), dim, aliases=x.aliases)


@rule("expand broadcast_to")
def expand(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x = sharded(x)
    shape = list(shape_after(func, x, *args, **kwargs))
    dim = x.sharded_dim + len(shape) - x.ndim
    require(shape[dim] == x.length)
    shape[dim] = -1
    return x.result(x.local.expand(shape), dim, aliases=x.aliases)


@rule("repeat")
def repeat(func: Operator, x: Tensor, *counts: Any) -> Tensor:
    x = sharded(x)
    local = func(x.local, *counts)
    dim = x.sharded_dim + local.ndim - x.ndim
    count = _as_numbers(counts[0] if isinstance(counts[0], Sequence) else counts)[dim]
    return x.result(local, dim, x.ownership.tiled(count))


@rule("repeat_interleave")
def repeat_interleave(
    func: Operator, x: Tensor, repeats: Any, dim: int, output_size: int | None = None
) -> Tensor:
    x = sharded(x)
    if dim_of(x, dim) != x.sharded_dim:
        require(not isinstance(repeats, Sharded))
        return x.result(func(x.local, repeats, dim, output_size=output_size))
    require(isinstance(repeats, int) and output_size in (None, x.length * repeats))
    return x.result(func(x.local, repeats, dim), ownership=x.ownership.scaled(repeats))
