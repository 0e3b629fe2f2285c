"""The modulation of tokens by a condition, in MindSpeed-MM's form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer


def t2i_modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Return `x * (1 + scale) + shift`. The three are broadcast."""
    return shift.addcmul(x, 1 + scale)


def modulate(
    norm_func: Callable[[Tensor], Tensor], x: Tensor, shift: Tensor, scale: Tensor
) -> Tensor:
    """Normalise `x` in at least float32, then modulate it. The result has the dtype of `x`.

    Args:
        norm_func: the norm.
        x: `[b, s, d]`, any of the tokens.
        shift: `[b, d]`.
        scale: `[b, d]`.
    """
    normed = norm_func(at_least_float32(x)).to(x.dtype)
    return t2i_modulate(normed, shift[:, None], scale[:, None]).to(x.dtype)


class _StartsAtZero(nn.Module):
    """A linear layer that resets itself to zeros, so that a build on the meta device has them."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)


class _ZeroLinear(_StartsAtZero, nn.Linear):
    pass


class _ZeroColumnLinear(_StartsAtZero, ColumnParallelLinear):
    pass


class ModulateDiT(ParallelLayer):
    """An activation and a linear layer, which turn a condition into shifts, scales and gates.

    The state dict has `linear.weight`, in full `[factor hidden_size, hidden_size]`, and
    `linear.bias`. `linear` returns a tensor, not a pair.

    Args:
        hidden_size: the width of the condition, and of each vector that is made from it.
        factor: the number of those vectors.
        act_layer: builds the activation.
        enable_tensor_parallel: whether the output features are sharded over the TP ranks. Otherwise
            the layer is torch's, and replicated.
        gather_tensor_parallel_output: whether to all-gather those features. Otherwise a rank gets
            one contiguous slice of all `factor hidden_size`, not a slice of each vector.
        zero_initialize: whether the weight and the bias start at zero.
        parallel: the parallel context to bind. None takes the current one.
    """

    linear: Any

    def __init__(
        self,
        hidden_size: int,
        factor: int,
        act_layer: Callable[[], Any],
        enable_tensor_parallel: bool = False,
        gather_tensor_parallel_output: bool = True,
        zero_initialize: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.enable_tensor_parallel = enable_tensor_parallel
        self.gather_tensor_parallel_output = (
            enable_tensor_parallel and gather_tensor_parallel_output
        )
        self.act, widths = act_layer(), (hidden_size, factor * hidden_size)
        if enable_tensor_parallel:
            sharded = _ZeroColumnLinear if zero_initialize else ColumnParallelLinear
            self.linear = sharded(*widths, parallel=self.parallel, sequence_parallel=False)
        else:
            plain = _ZeroLinear if zero_initialize else nn.Linear
            self.linear = plain(*widths, dtype=self.parallel.params_dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Project a condition. Under tensor parallelism, all TP ranks must call it.

        Args:
            x: `[..., hidden_size]`, replicated over the TP ranks.

        Returns:
            `[..., factor hidden_size]`, or this rank's slice of that width if it is not gathered.
        """
        out = self.linear(self.act(x))
        return self.linear.shard.gather(out, -1) if self.gather_tensor_parallel_output else out
