"""Ascend's grouped matmul, which has no derivative of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_mm.backends.grouped_kernel import GroupedKernel, Groups

from ._fusion import DTYPES

_WIDEST = 65_535
_SPLIT_ROWS, _SPLIT_INNER_AXIS = 0, 2  # values of group_type


class NpuGroupedKernel(GroupedKernel):
    most_groups = 1024

    def encode(self, counts: Tensor) -> Tensor:
        return counts.long().contiguous()

    def multiply(self, x: Tensor, weight: Tensor, groups: Groups, transpose: bool) -> Tensor:
        weight = _dense(weight).mT if transpose else _dense(weight)
        return _call(_dense(x), weight, groups, split_item=2, group_type=_SPLIT_ROWS)

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        left, right = _dense(left).T, _dense(right)
        return _call(left, right, groups, split_item=3, group_type=_SPLIT_INNER_AXIS)


GROUPED = NpuGroupedKernel()


def choose_grouped_kernel(
    device: torch.device, dtype: torch.dtype, widths: Sequence[int]
) -> GroupedKernel | str:
    """Return the fused kernel for these matrices, or the reason why there is none."""
    if dtype not in DTYPES:
        return f"npu_grouped_matmul does not take {dtype}"
    # Backward makes each width an inner axis. With a width of 1, strides cannot show a transpose.
    if any(width < 2 or width > _WIDEST for width in widths):
        return f"npu_grouped_matmul needs widths from 2 to {_WIDEST}"
    return GROUPED


def _call(left: Tensor, right: Tensor, groups: Groups, split_item: int, group_type: int) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [left],
        [right],
        group_list=groups.on_device,
        group_list_type=1,  # counts, not cumulative ends
        split_item=split_item,
        group_type=group_type,
    )[0]


def _dense(x: Tensor) -> Tensor:
    """CANN recognises a transpose by exact strides. `contiguous` leaves those of a single row."""
    return x.contiguous().view(-1).view(x.shape)
