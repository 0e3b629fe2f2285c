"""Adaptive norms and gates, and the two ways in which a condition becomes their values.

A condition is per sample, with a batch axis in front, or per token, with both axes of the tokens
in front and cut like them.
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
    """norm(x) (1 + scale) + shift, computed in the wider dtype and returned in that of `x`.

    Args:
        norm_type: "layernorm" or "rmsnorm".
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
        """Modulate `x` by values that broadcast against it."""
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
    """Return x + gate update, computed in the widest dtype and returned in that of `x`."""
    _check_fits(gate, x)
    return add_gated(x, update, gate)


def _check_fits(values: Tensor, x: Tensor) -> None:
    # Broadcasting would silently blow a lone token up to the length of uncut values.
    if values.dim() != x.dim() or any(
        size != 1 and size != full for size, full in zip(values.shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"Modulation of the shape {list(values.shape)} does not fit tokens of the shape "
            f"{list(x.shape)}. Values per sample need a sequence axis of 1; values per token "
            "must be cut like the tokens, with parallel.split_sequence."
        )


class Modulation(ParallelLayer):
    """SiLU and a linear layer that give `parts` shifts, scales and gates.

    The weight is cut over the TP ranks: in Flux, such layers are a quarter of the model.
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
        """Map [..., c] to [..., parts, d]. `spread` turns that into one tensor per part."""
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
    """A block's own learned offsets to a modulation that all blocks share, added in float32."""

    def __init__(self, dim: int, parts: int, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.table = nn.Parameter(torch.empty(1, parts, dim, dtype=self.parallel.params_dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=self.table.shape[-1] ** -0.5)

    def forward(self, shared: Tensor) -> Tensor:
        """Map [..., parts or 1, d] to [..., parts, d]."""
        _, parts, dim = self.table.shape
        if shared.dim() not in (3, 4) or shared.shape[-2:] not in ((parts, dim), (1, dim)):
            raise ValueError(
                f"The modulation has the shape {list(shared.shape)}. Pass [batch, {parts}, {dim}], "
                f"or the two axes of the tokens and then [{parts}, {dim}]."
            )
        return self.table + at_least_float32(shared)


def spread(modulation: Tensor, sequence_dim: int = 0) -> tuple[Tensor, ...]:
    """Turn [..., parts, d], per sample or per token, into parts that broadcast against tokens."""
    return (modulation.unsqueeze(sequence_dim) if modulation.dim() == 3 else modulation).unbind(-2)
