"""Rules for operators that slide a window over an image, a video or a sound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._halos import per_dim, sliding, with_halos
from ._reductions import locally
from ._table import Operator, none_sharded, require, rule, sharded

Sizes = int | Sequence[int]


def _spatial_axis(func: Operator, x: Sharded) -> tuple[int, int]:
    """Return the operator's number of spatial dims, and which is sharded. -2 is the batch."""
    dims = int(func.__name__[-2])
    require(x.ndim == dims + 2)
    return dims, x.sharded_dim - 2


@rule("conv1d conv2d conv3d")
def convolution(
    func: Operator,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Any = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    dims, axis = _spatial_axis(func, x := sharded(x))
    require(none_sharded(weight, bias) and weight.ndim == x.ndim)
    strides, dilations = per_dim(stride, dims), per_dim(dilation, dims)
    extents = [d * (size - 1) + 1 for d, size in zip(dilations, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        is_even = padding == "same" and set(strides) == {1} and all(n % 2 for n in extents)
        require(is_even or padding == "valid")
        padding = [n // 2 for n in extents] if is_even else 0
    margins = per_dim(padding, dims)

    def compute(local: Tensor) -> Tensor:
        return func(local, weight, bias, strides, margins, dilations, groups)

    if axis < 0 or (extents[axis], strides[axis], margins[axis]) == (1, 1, 0):
        return locally(compute, x, [1])
    margin, margins[axis] = margins[axis], 0
    return sliding(x, extents[axis], strides[axis], margin, compute)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    func: Operator,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    dims, axis = _spatial_axis(func, x := sharded(x))
    require(none_sharded(weight, bias) and weight.ndim == x.ndim)
    strides, margins, extras, dilations = (
        per_dim(value, dims) for value in (stride, padding, output_padding, dilation)
    )

    def compute(local: Tensor) -> Tensor:
        return func(local, weight, bias, strides, margins, extras, groups, dilations)

    if axis < 0:
        return locally(compute, x, [1])
    step, margin, extent = (
        strides[axis],
        margins[axis],
        dilations[axis] * (weight.shape[axis + 2] - 1) + 1,
    )
    length = (x.length - 1) * step + extent - 2 * margin + extras[axis]
    margins[axis] = extras[axis] = 0

    def reads(results: Span) -> Span:
        """Input i reaches the `extent` results from `i * step - margin` on."""
        start, last = results.start + margin, results.stop - 1 + margin
        first = min(math.ceil((start - extent + 1) / step), start // step)
        return Span(first, max(last // step, math.ceil((last - extent + 1) / step)) + 1)

    return with_halos(x, length, reads, compute, first_result=lambda i: i * step - margin)


@rule("F.avg_pool1d F.avg_pool2d F.avg_pool3d")
def average_pool(
    func: Operator,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *divisor: int | None,
) -> Tensor:
    require(not ceil_mode and count_include_pad)
    return _pool(func, sharded(x), kernel_size, stride, padding, 0.0, False, True, *divisor)


@rule("F.max_pool1d F.max_pool2d F.max_pool3d")
def max_pool(
    func: Operator,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    require(dilation == 1 and x.is_floating_point() and not (ceil_mode or return_indices))
    return _pool(func, sharded(x), kernel_size, stride, padding, -math.inf)


def _pool(
    func: Operator,
    x: Sharded,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    fill: float,
    *rest: Any,
) -> Tensor:
    dims, axis = _spatial_axis(func, x)
    sizes, strides, margins = (per_dim(value, dims) for value in (size, stride or size, padding))

    def compute(local: Tensor) -> Tensor:
        return func(local, sizes, strides, margins, *rest)

    if axis < 0:
        return locally(compute, x)
    margin, margins[axis] = margins[axis], 0
    return sliding(x, sizes[axis], strides[axis], margin, compute, fill)


@rule("F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d")
def global_average_pool(func: Operator, x: Tensor, output_size: Sizes) -> Tensor:
    dims, axis = _spatial_axis(func, x := sharded(x))
    if axis < 0:
        return locally(lambda local: func(local, output_size), x)
    require(per_dim(output_size, dims)[axis] == 1)
    return func(x.mean(x.sharded_dim, keepdim=True), output_size)
