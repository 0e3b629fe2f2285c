"""Grouped matmuls as one ordinary matmul for each group."""

from collections.abc import Sequence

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
        sizes = _sizes(groups)
        for size, rows, matrix, result in zip(
            sizes, x.split(sizes), weight.unbind(), out.split(sizes), strict=True
        ):
            if size:
                torch.mm(rows, matrix, out=result)
        return out

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        sizes = _sizes(groups)
        shape = len(sizes), left.shape[1], right.shape[1]
        if not (left.numel() and right.numel()):
            return left.new_zeros(shape)
        out = left.new_empty(shape)
        for size, columns, rows, result in zip(
            sizes, left.T.split(sizes, 1), right.split(sizes), out.unbind(), strict=True
        ):
            if size:
                torch.mm(columns, rows, out=result)
            else:
                result.zero_()
        return out


LOOP = Loop()


def _sizes(groups: Groups) -> list[int]:
    assert groups.on_host is not None
    return list(groups.on_host)


def plain_loop(x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
    """The same in operators that autograd, `torch.func` and the compiler can all follow."""
    if not counts:
        return x @ weight.sum(0)  # empty, but both inputs get a gradient
    parts = zip(x.split(list(counts)), weight.unbind(), strict=True)
    return torch.cat([rows @ matrix for rows, matrix in parts])
