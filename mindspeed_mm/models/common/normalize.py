"""Normalisation layers. Their parameters are replicated, and they work in any layout."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["FP32LayerNorm", "LlamaRMSNorm", "RMSNorm", "normalize"]


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_width(x: Tensor, width: int) -> None:
    if x.shape[-1] != width:
        raise ValueError(f"The input has the shape {list(x.shape)}, but the norm is {width} wide.")


class _Norm(ParallelLayer):
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def _create(self, dim: int, eps: float, weight: bool, bias: bool) -> None:
        self.dim, self.eps = dim, eps
        for name, wanted in (("weight", weight), ("bias", bias)):
            values = torch.empty(dim, dtype=self.parallel.params_dtype)
            self.register_parameter(name, nn.Parameter(values) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros."""
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.dim}, eps={self.eps}, elementwise_affine={self.weight is not None}"


class RMSNorm(_Norm):
    """Root-mean-square normalisation of the last dim.

    It normalises in at least float32, casts back, and then multiplies by the weight. The state dict
    has a replicated `weight` of `[dim]`.

    Args:
        dim: the size of the last dim.
        eps: added to the mean square.
        elementwise_affine: whether the norm has a weight.
        zero_centered: whether the factor is `1 + weight`, as in Gemma and Qwen3.5. The weight then
            starts at 0, and is applied before the result is cast back.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: accepted for ported code. It changes no result.
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        *,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__(parallel, sequence_parallel)
        self.zero_centered = zero_centered
        self._create(dim, eps, weight=elementwise_affine, bias=False)

    def reset_parameters(self) -> None:
        """Set the weight so that the factor is 1."""
        if self.weight is not None:
            nn.init.constant_(self.weight, 0 if self.zero_centered else 1)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", zero_centered=True" if self.zero_centered else "")

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `[..., dim]`. Any dim but the last may be sharded, and nothing is sent."""
        _check_width(x, self.dim)
        if self.weight is None or not self.zero_centered:
            return backends.rms_norm(x, self.weight, self.eps)
        wide = at_least_float32(x)  # in 16 bits, adding 1 would round a small weight away
        return backends.rms_norm(wide, 1 + self.weight.to(wide.dtype), self.eps).to(x.dtype)


class LlamaRMSNorm(RMSNorm):
    """`RMSNorm` with the argument names of Llama. The state dict has `weight`.

    Args:
        hidden_size: the size of the last dim.
        eps: added to the mean square.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self, hidden_size: int, eps: float = 1e-6, *, parallel: ParallelContext | None = None
    ) -> None:
        super().__init__(hidden_size, eps, parallel=parallel)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if len(self.normalized_shape) != 1:
            return super().forward(input)
        _check_width(input, self.normalized_shape[0])
        return backends.layer_norm(input, self.weight, self.bias, self.eps)


class ChannelLayerNorm(nn.Module):
    """A layer norm over dim 1 of `[b, channels, ...]`."""

    def __init__(self, norm: LayerNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.movedim(1, -1)).movedim(-1, 1)


class FP32LayerNorm(_Norm):
    """A layer norm that computes in at least float32, and returns the dtype of its input.

    The state dict has `weight` and `bias`. Both are `[dim]` and replicated.

    Args:
        dim: the size of the last dim.
        eps: added to the variance.
        sequence_parallel: accepted for ported code. It changes no result.
        elementwise_affine: whether the norm has parameters.
        bias: whether those include a bias.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        sequence_parallel: bool | None = False,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel, sequence_parallel)
        self._create(dim, eps, weight=elementwise_affine, bias=elementwise_affine and bias)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `[..., dim]`. Any dim but the last may be sharded, and nothing is sent."""
        _check_width(x, self.dim)
        wide = at_least_float32(x)
        weight, bias = (None if p is None else p.to(wide.dtype) for p in (self.weight, self.bias))
        return backends.layer_norm(wide, weight, bias, self.eps).to(x.dtype)


def normalize(
    in_channels: int,
    num_groups: int = 32,
    eps: float = 1e-6,
    affine: bool = True,
    norm_type: str = "groupnorm",
    gather: bool = False,
    *,
    parallel: ParallelContext | None = None,
    sequence_parallel: bool | None = None,
) -> nn.Module:
    """Build a norm by its name, with replicated parameters in the context's `params_dtype`.

    A layer norm or an RMS norm normalises the last dim. A group norm takes `[b, channels, ...]`,
    and its statistics cover only this rank's tensor. "aelayernorm" takes that shape too, and is a
    layer norm over each position's channels, with the keys `norm.weight` and `norm.bias`.

    Args:
        in_channels: the size of the dim that is normalised.
        num_groups: the number of groups of a group norm. The other norms ignore it.
        eps: added to the variance.
        affine: whether the norm has a `weight`, and a `bias` unless it is an RMS norm.
        norm_type: "groupnorm", "aelayernorm", "layernorm", "rmsnorm" or "zero_centered_rmsnorm".
        gather: must be False. MindSpeed-MM's norms for a sharded VAE are not offered.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: accepted for ported code. It changes no result.
    """
    if gather:
        raise ValueError(
            f"norm_type={norm_type!r} with gather={gather} is a norm of a sharded video, which "
            "is not offered. Pass gather=False, and call mindspeed_mm.parallelize on the VAE."
        )
    dtype = (parallel or get_parallel_context()).params_dtype
    if norm_type == "groupnorm":
        return nn.GroupNorm(num_groups, in_channels, eps, affine, dtype=dtype)
    if norm_type == "layernorm":
        return LayerNorm(in_channels, eps, affine, dtype=dtype)
    if norm_type == "aelayernorm":
        return ChannelLayerNorm(LayerNorm(in_channels, eps, affine, dtype=dtype))
    if norm_type in ("rmsnorm", "zero_centered_rmsnorm"):
        return RMSNorm(
            in_channels,
            eps,
            elementwise_affine=affine,
            zero_centered=norm_type != "rmsnorm",
            parallel=parallel,
            sequence_parallel=sequence_parallel,
        )
    raise ValueError(
        f"norm_type={norm_type!r} must be 'groupnorm', 'aelayernorm', 'layernorm', 'rmsnorm' or "
        "'zero_centered_rmsnorm'."
    )
