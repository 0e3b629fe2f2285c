"""Embed the conditions of a diffusion model. These layers are small, so they are replicated."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from .activations import get_activation_layer
from .normalize import at_least_float32

__all__ = ["TextEmbedding", "TimestepEmbedding", "timestep_features"]


def timestep_features(timesteps: Tensor, dim: int, max_period: float = 10000.0) -> Tensor:
    """Return the sinusoidal features of timesteps.

    Feature `i` is `cos(timestep * f)` and feature `dim/2 + i` is `sin(timestep * f)`, where
    `f = max_period ** (-2 i / dim)`. The cosines come first, as with diffusers'
    `flip_sin_to_cos=True` and `downscale_freq_shift=0`.

    Args:
        timesteps: integers or floats of any shape.
        dim: the number of features, which must be even.
        max_period: sets the lowest frequency.

    Returns:
        `[..., dim]` in at least float32.
    """
    _check_even(dim)
    timesteps, half = at_least_float32(timesteps), dim // 2
    steps = torch.arange(half, dtype=timesteps.dtype, device=timesteps.device)
    angles = timesteps[..., None] * torch.exp(-math.log(max_period) * steps / half)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _check_even(dim: int) -> None:
    if dim < 2 or dim % 2:
        raise ValueError(f"{dim} timestep features do not pair up. Ask for an even number.")


class TextEmbedding(ParallelLayer):
    """Two linear layers that bring a text encoder's features to the model's width.

    The state dict has `linear_1.weight` of `[dim, text_dim]`, `linear_2.weight` of `[dim, dim]`,
    and a `bias` for each. All are replicated.

    Args:
        text_dim: the width of the input.
        dim: the width of the output.
        activation_fn: the activation between the layers, as `get_activation_layer` names it.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        text_dim: int,
        dim: int,
        activation_fn: str = "gelu_tanh",
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.linear_1 = nn.Linear(text_dim, dim, dtype=self.parallel.params_dtype)
        self.activation = get_activation_layer(activation_fn)()
        self.linear_2 = nn.Linear(dim, dim, dtype=self.parallel.params_dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., text_dim]` to `[..., dim]`. The input may be sharded, and nothing is sent."""
        return self.linear_2(self.activation(self.linear_1(x)))


class TimestepEmbedding(TextEmbedding):
    """Two linear layers with SiLU between them, applied to `timestep_features`.

    The state dict has `linear_1.weight` of `[dim, frequency_dim]`, `linear_2.weight` of
    `[dim, dim]`, and a `bias` for each. All are replicated.

    Args:
        frequency_dim: the number of sinusoidal features, which must be even.
        dim: the width of the output.
        max_period: as for `timestep_features`.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        frequency_dim: int,
        dim: int,
        max_period: float = 10000.0,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        _check_even(frequency_dim)
        super().__init__(frequency_dim, dim, "silu", parallel=parallel)
        self.frequency_dim, self.max_period = frequency_dim, max_period

    def forward(self, timesteps: Tensor) -> Tensor:
        """Map timesteps of any shape to `[..., dim]` in the layer's dtype. Nothing is sent."""
        features = timestep_features(timesteps, self.frequency_dim, self.max_period)
        return super().forward(features.to(next(self.parameters()).dtype))
