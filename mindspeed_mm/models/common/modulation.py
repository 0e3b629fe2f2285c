"""Modulation of tokens by a condition, as in adaptive layer norm (adaLN).

`Modulation` turns a condition into shifts, scales and gates, and `spread` separates them.
`AdaptiveLayerNorm` and `gated_residual` apply them to the tokens.

A condition per sample has the batch dim in front, and is replicated. A condition per token has the
two leading dims of the tokens, and is sharded like them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.elementwise import add_gated
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

from .hooks import is_plain
from .linear import ColumnParallelLinear
from .normalize import FP32LayerNorm, LayerNorm, at_least_float32, normalize

__all__ = ["AdaptiveLayerNorm", "Modulation", "ModulationTable", "gated_residual", "spread"]


class AdaptiveLayerNorm(ParallelLayer):
    """A norm whose scale and shift are arguments: `norm(x) * (1 + scale) + shift`.

    With `elementwise_affine`, the state dict has a replicated `norm.weight` of `[dim]`, and
    `norm.bias` for a layer norm. Otherwise it is empty.

    Args:
        dim: the width of the tokens.
        eps: the epsilon of the norm.
        norm_type: "layernorm" or "rmsnorm".
        elementwise_affine: whether the norm also has parameters of its own.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        *,
        norm_type: str = "layernorm",
        elementwise_affine: bool = False,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        if norm_type not in ("layernorm", "rmsnorm"):
            raise ValueError(f"norm_type={norm_type!r} must be 'layernorm' or 'rmsnorm'.")
        self.norm = (
            FP32LayerNorm(dim, eps, parallel=self.parallel)
            if elementwise_affine and norm_type == "layernorm"
            else normalize(dim, 1, eps, elementwise_affine, norm_type, parallel=self.parallel)
        )

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """Modulate `x` in the wider of its dtype and that of `scale`. Nothing is sent.

        Args:
            x: `[s/(cp tp), b, dim]` or batch first, this rank's tokens.
            shift: `[1, b, dim]` per sample, or shaped and sharded like `x`, as `spread` gives it.
            scale: shaped like `shift`.

        Returns:
            A tensor with the shape and dtype of `x`.
        """
        _check_fits(scale, x)
        wide = x.to(torch.promote_types(x.dtype, scale.dtype))
        if self._is_affine_map(shift, scale):
            weight, bias = (v.flatten().to(wide.dtype) for v in (1 + scale, shift))
            return backends.layer_norm(wide, weight, bias, self.norm.eps).to(x.dtype)  # type: ignore[arg-type]
        return torch.addcmul(shift, self.norm(wide), 1 + scale).to(x.dtype)

    def _is_affine_map(self, shift: Tensor, scale: Tensor) -> bool:
        """Whether all tokens share the values, so that the norm's kernel can apply them."""
        norm = self.norm
        if (
            torch.compiler.is_compiling()
            or not is_plain(norm, LayerNorm)
            or norm.weight is not None
        ):
            return False
        return (
            shift.shape == scale.shape
            and scale.shape[-1:] == (scale.numel(),) == norm.normalized_shape
        )


def gated_residual(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return `x + gate * update`, computed in the widest of their dtypes. Nothing is sent.

    Args:
        x: `[s/(cp tp), b, d]` or batch first, this rank's tokens.
        update: shaped and sharded like `x`.
        gate: `[1, b, d]` per sample, or shaped and sharded like `x`, as `spread` gives it.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    _check_fits(gate, x)
    return add_gated(x, update, gate)


def _check_fits(values: Tensor, x: Tensor) -> None:
    # Broadcasting would silently blow a lone token up to the length of unsharded values.
    if values.dim() != x.dim() or any(
        size != 1 and size != full for size, full in zip(values.shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"Modulation of the shape {list(values.shape)} does not fit tokens of the shape "
            f"{list(x.shape)}. Values per sample need a sequence axis of 1; values per token "
            "must be sharded like the tokens, with parallel.split_sequence."
        )


class Modulation(ParallelLayer):
    """SiLU and a linear layer that turn a condition into shifts, scales and gates.

    The state dict has `linear.weight` of `[parts * dim, condition_dim]`, with one part's rows after
    another's, and `linear.bias`. Both are sharded over the TP ranks, since such layers are a
    quarter of Flux. The result is all-gathered.

    Args:
        condition_dim: the width of the condition.
        dim: the width of the tokens that will be modulated.
        parts: how many vectors to make, such as 3 for a shift, a scale and a gate.
        bias: whether the linear layer has a bias.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        condition_dim: int,
        dim: int,
        parts: int,
        bias: bool = True,
        *,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.parts, self.dim = parts, dim
        self.linear = ColumnParallelLinear(
            condition_dim,
            parts * dim,
            bias,
            gather_output=True,
            parallel=self.parallel,
            sequence_parallel=False,
        )

    def forward(self, condition: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Compute the values. All ranks of the replica must call it.

        Args:
            condition: `[b, condition_dim]` and replicated, or `[s/(cp tp), b, condition_dim]` and
                sharded like the tokens.
            partition: how a condition per token is sharded. If the layer needs it and it is
                missing, the ranks first gather their lengths.

        Returns:
            `[b, parts, dim]` or `[s/(cp tp), b, parts, dim]`. Pass it to `spread`.
        """
        if condition.dim() not in (2, 3):
            raise ValueError(
                f"The condition has the shape {list(condition.shape)}. Pass [batch, width], or "
                "three axes like the tokens'."
            )
        condition = F.silu(condition)
        if condition.dim() == 2 or self.token_axes.tp.size == 1:
            values = self.linear(condition)
        else:
            # TP ranks compute different features, so they must do so for the same tokens.
            layout, dim = self.token_layout(condition, partition), self.sequence_dim
            values = self.linear(layout.gather_chunk(condition, dim))
            values = layout.over_tp.span(self.parallel.tp_rank).of(values, dim)
        return values.unflatten(-1, (self.parts, self.dim))


class ModulationTable(ParallelLayer):
    """A block's own learned offsets to a modulation that all blocks share, as in Wan.

    The state dict has `table`, which is `[1, parts, dim]` and replicated.

    Args:
        dim: the width of the tokens.
        parts: the number of shifts, scales and gates.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(self, dim: int, parts: int, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.table = nn.Parameter(torch.empty(1, parts, dim, dtype=self.parallel.params_dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the table from a normal distribution with a variance of `1 / dim`."""
        nn.init.normal_(self.table, std=self.table.shape[-1] ** -0.5)

    def forward(self, shared: Tensor) -> Tensor:
        """Add the table to the shared values. Nothing is sent.

        Args:
            shared: `[b, parts, dim]` or `[s/(cp tp), b, parts, dim]`. The dim of the parts may be
                1.

        Returns:
            `[b, parts, dim]` or `[s/(cp tp), b, parts, dim]`, in at least float32.
        """
        _, parts, dim = self.table.shape
        if shared.dim() not in (3, 4) or shared.shape[-2:] not in ((parts, dim), (1, dim)):
            raise ValueError(
                f"The modulation has the shape {list(shared.shape)}. Pass [batch, {parts}, {dim}], "
                f"or the two axes of the tokens and then [{parts}, {dim}]."
            )
        return self.table + at_least_float32(shared)


def spread(modulation: Tensor, sequence_dim: int = 0) -> tuple[Tensor, ...]:
    """Separate a modulation into one tensor per part, each of which broadcasts against tokens.

    Args:
        modulation: `[b, parts, d]` per sample, or `[s/(cp tp), b, parts, d]` per token.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`.

    Returns:
        One view for each part. Values per sample get a dim of size 1 at `sequence_dim`.
    """
    return (modulation.unsqueeze(sequence_dim) if modulation.dim() == 3 else modulation).unbind(-2)
