"""Grouped matmuls as one ordinary matmul for each group."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .grouped_kernel import GroupedKernel, Groups


class Loop(GroupedKernel):
    """Each matmul writes into its part of the result, so nothing is concatenated afterwards."""

    def multiply(self, x: Tensor, weight: Tensor, groups: Groups, transpose: bool) -> Tensor:
        weight = weight.mT if transpose else weight
        if not (x.numel() and weight.numel()):
            return x.new_zeros(len(x), weight.shape[2])
        out = x.new_empty(len(x), weight.shape[2])
        for index, start, stop in _ranges(groups):
            if stop > start:
                torch.mm(x[start:stop], weight[index], out=out[start:stop])
        return out

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        ranges = list(_ranges(groups))
        shape = len(ranges), left.shape[1], right.shape[1]
        if not (left.numel() and right.numel()):
            return left.new_zeros(shape)
        out = left.new_empty(shape)
        for index, start, stop in ranges:
            if stop > start:
                torch.mm(left[start:stop].T, right[start:stop], out=out[index])
            else:
                out[index].zero_()
        return out


LOOP = Loop()


def _ranges(groups: Groups) -> Iterator[tuple[int, int, int]]:
    assert groups.on_host is not None
    for index, stop in enumerate(accumulate(groups.on_host)):
        yield index, stop - groups.on_host[index], stop


def plain_loop(x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
    """The same in operators that autograd, `torch.func` and the compiler can all follow."""
    if not counts:
        return x @ weight.sum(0)  # empty, but both inputs get a gradient
    parts = zip(x.split(list(counts)), weight.unbind(), strict=True)
    return torch.cat([rows @ matrix for rows, matrix in parts])
