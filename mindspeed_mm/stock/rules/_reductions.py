"""Rules for operators that work along some dims."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.stock.tensors.movement import add_up
from mindspeed_mm.stock.tensors.operands import never_empty, without_dummy
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._pointwise import pointwise
from ._table import Operator, dims_of, none_sharded, require, rule, sharded


def locally(compute: Callable[[Tensor], Any], x: Sharded, dims: Sequence[int] = ()) -> Any:
    """Run a function that treats each position on its own. It may remove `dims`, or keep them."""
    require(x.sharded_dim not in dims)

    def wrap(y: Tensor) -> Tensor:
        removed = sum(dim < x.sharded_dim for dim in dims) if y.ndim < x.ndim else 0
        return x.result(without_dummy(y, x.sharded_dim - removed, x), x.sharded_dim - removed)

    result = compute(never_empty(x.local, x.sharded_dim))
    return wrap(result) if isinstance(result, Tensor) else type(result)([wrap(y) for y in result])


def along_other_dims(
    position: int, default: int | None, func: Operator, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`position` says which argument after `x` names the dims."""
    require(none_sharded(*args, *kwargs.values()))
    dims = (
        args[position] if len(args) > position else kwargs.get("dim", kwargs.get("dims", default))
    )
    require(not isinstance(dims, bool))  # `var` also takes `unbiased` in that place
    return locally(lambda local: func(local, *args, **kwargs), sharded(x), dims_of(x, dims))


for _names, _position, _default in [
    ("softmax log_softmax logsumexp cumsum cumprod prod amax amin argmax argmin", 0, None),
    ("var std var_mean std_mean", 0, None),
    ("torch.norm Tensor.norm linalg.norm linalg.vector_norm roll", 1, None),
    ("sort argsort F.glu", 0, -1),
    ("topk", 1, -1),
    ("F.normalize", 1, 1),
]:
    rule(_names)(partial(along_other_dims, _position, _default))


@rule("max min")
def extreme(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        return pointwise(func, x, *args, **kwargs)
    return along_other_dims(0, None, func, x, *args, **kwargs)


@rule("flip")
def flip(func: Operator, x: Tensor, *dims: Any, **kwargs: Any) -> Any:
    return along_other_dims(0, None, func, x, *([dims] if len(dims) > 1 else dims), **kwargs)


@rule("tril triu")
def triangle(func: Operator, x: Tensor, diagonal: int = 0) -> Tensor:
    return locally(lambda local: func(local, diagonal), sharded(x), dims_of(x, (-2, -1)))


@rule("sum mean any all")
def total(
    func: Operator, x: Tensor, dim: Any = None, keepdim: bool = False, **options: torch.dtype
) -> Tensor:
    """Over the sharded dim, every rank gets the same bits. So a branch on them is safe."""
    x, dims = sharded(x), dims_of(x, dim)
    if x.sharded_dim not in dims:
        return locally(lambda local: func(local, dims, keepdim, **options), x, dims)
    if func.__name__ in ("any", "all"):
        require(x.dtype != torch.uint8)  # whose result is no boolean
        is_any = func.__name__ == "any"
        found = add_up((x.local.bool() == is_any).sum(dims, keepdim, dtype=torch.int32), x.group)
        return found > 0 if is_any else found == 0
    is_inexact = (dtype := options.get("dtype") or x.dtype).is_floating_point or dtype.is_complex
    require(is_inexact or func.__name__ == "sum")
    wide = {"dtype": at_least_float32(dtype)} if dtype.is_floating_point else options
    result = add_up(x.local.sum(dims, keepdim, **wide), x.group)
    if func.__name__ == "mean":
        result = result / math.prod(x.shape[dim] for dim in dims)
    if is_inexact and dtype.itemsize < 4:  # on some devices, autocast would leave it wide
        return result.to(func(x.local.new_zeros(1), **options).dtype)
    return result
