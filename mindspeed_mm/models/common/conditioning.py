"""Embedders of what steers a diffusion model. They are small, so every rank holds them whole."""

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
    """Map [...] to [..., dim] in float32: cosines, then sines, of falling frequencies."""
    _check_even(dim)
    timesteps, half = at_least_float32(timesteps), dim // 2
    steps = torch.arange(half, dtype=timesteps.dtype, device=timesteps.device)
    angles = timesteps[..., None] * torch.exp(-math.log(max_period) * steps / half)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _check_even(dim: int) -> None:
    if dim < 2 or dim % 2:
        raise ValueError(f"{dim} timestep features do not pair up. Ask for an even number.")


class TextEmbedding(ParallelLayer):
    """Two linear layers that bring a text encoder's features to the model's width."""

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
        """Map [..., text_dim] to [..., dim]."""
        return self.linear_2(self.activation(self.linear_1(x)))


class TimestepEmbedding(TextEmbedding):
    """The same two layers, with SiLU, on `timestep_features`."""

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
        """Map timesteps of any shape, integer or not, to [..., dim]."""
        features = timestep_features(timesteps, self.frequency_dim, self.max_period)
        return super().forward(features.to(next(self.parameters()).dtype))
