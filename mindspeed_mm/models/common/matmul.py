"""A linear layer's arithmetic without its module, so that it can be run in pieces. Internal."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends.derivatives import is_transformed

from ._late_gradient import LateGradient


@dataclass(frozen=True)
class LowRank:
    """The term of a LoRA adapter."""

    down: Tensor
    up: Tensor
    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x.to(self.down.dtype), self.down) * self.scale, self.up)


@dataclass(frozen=True)
class Matmul:
    weight: Tensor
    bias: Tensor | None
    low_rank: LowRank | None = None
    late: LateGradient | None = None

    def __call__(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """Apply the layer to `x`. If `total` holds an earlier result, add to that.

        Only the first term of such a sum may have a bias.
        """
        if total is not None:
            assert self.bias is None
            # Not in place: a selective checkpoint may have kept `total`.
            y = total.addmm(x.to(total.dtype), self.weight.T.to(total.dtype))
        elif self.late is not None:
            y = self.late.multiply(
                backends.autocast_inputs(x)[0], self.weight, self.bias, 1
            ).squeeze(0)
        else:
            y = F.linear(x, self.weight, self.bias)
        return y if self.low_rank is None else y + self.low_rank(x).to(y.dtype)

    def halves_swapped(self, x: Tensor) -> Tensor:
        """Return the second half of the output features and then the first, as [2, ...]."""
        matmul = self if self.late is not None else self._split_backward()
        assert matmul.late is not None
        y = matmul.late.multiply(backends.autocast_inputs(x)[0], matmul.weight, matmul.bias, 2)
        if self.low_rank is None:
            return y
        down, up, scale = self.low_rank.down, self.low_rank.up, self.low_rank.scale
        term = LowRank(down, up.roll(len(up) // 2, 0), scale)(x).unflatten(-1, (2, y.shape[-1]))
        return y.add_(term.movedim(-2, 0))

    def split_outputs(self, sizes: list[int]) -> list[Matmul]:
        """Return matmuls that each give some of the output features."""
        if len(sizes) == 1:
            return [self]
        biases = [None] * len(sizes) if self.bias is None else self.bias.split(sizes)
        pieces = zip(self.weight.split(sizes), biases, self._low_ranks("up", sizes, 0), strict=True)
        return [Matmul(*piece) for piece in pieces]

    def split_inputs(self, sizes: list[int], with_bias: int) -> list[Matmul]:
        """Return matmuls that each read some of the input features, and add up to this one."""
        if len(sizes) == 1:
            return [self]
        biases = [self.bias if index == with_bias else None for index in range(len(sizes))]
        low_ranks = self._low_ranks("down", sizes, 1)
        pieces = zip(self.weight.split(sizes, 1), biases, low_ranks, strict=True)
        return [Matmul(*piece) for piece in pieces]

    def _low_ranks(self, factor: str, sizes: list[int], dim: int) -> list[LowRank | None]:
        if self.low_rank is None:
            return [None] * len(sizes)
        pieces = getattr(self.low_rank, factor).split(sizes, dim)
        return [replace(self.low_rank, **{factor: piece}) for piece in pieces]

    def with_late_weight_gradient(self) -> Matmul:
        """Return a matmul whose weight gets its gradient at this point in the graph.

        Call it between the starts and waits of an all-gather. Backward then sends the gradients of
        all tokens first, and computes that of the weight while they are in flight.
        """
        trains = self.weight.requires_grad and torch.is_grad_enabled()
        return self._split_backward() if trains and not is_transformed() else self

    def _split_backward(self) -> Matmul:
        (weight,) = backends.autocast_inputs(self.weight)
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        return Matmul(weight, bias, self.low_rank, LateGradient(weight, bias))
