"""CUDA's grouped matmul, which torch builds on CUTLASS."""

import torch
from torch import Tensor

from mindspeed_mm.backends.grouped_kernel import GroupedKernel, Groups
from mindspeed_mm.backends.tracing import strides_are_hidden

from ._alignment import aligned


class CudaGroupedKernel(GroupedKernel):
    most_groups = 1023

    def encode(self, counts: Tensor) -> Tensor:
        return counts.cumsum(0, dtype=torch.int32)

    def multiply(self, x: Tensor, weight: Tensor, groups: Groups, transpose: bool) -> Tensor:
        weight = _row_major(weight).mT if transpose else _row_major(weight)
        return torch._grouped_mm(_row_major(x), weight, offs=groups.on_device)

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        # In any other layout, every group would need a positive multiple of 8 rows.
        return torch._grouped_mm(_row_major(left).T, _row_major(right), offs=groups.on_device)


class BlackwellGroupedKernel(CudaGroupedKernel):
    """There, CUTLASS may store a stale accumulator for a group without rows (pytorch#172439)."""

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        out, ends = super().contract(left, right, groups), groups.on_device
        if groups.on_host is not None and all(groups.on_host):
            return out
        assert ends is not None
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return out.masked_fill_(is_empty[:, None, None], 0)


def _row_major(x: Tensor) -> Tensor:
    """Return aligned rows that do not overlap, as those of an expanded tensor do."""
    if not strides_are_hidden() and x.stride(-2) < x.shape[-1]:
        return x.clone(memory_format=torch.contiguous_format)
    return aligned(x)
