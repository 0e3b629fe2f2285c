"""The timestep embedding of CogVideoX or HunyuanVideo."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.models.common.conditioning import timestep_features
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._mlp import silu_mlp

__all__ = ["TimeStepEmbedding", "timestep_embedding"]


def timestep_embedding(
    timesteps: Tensor,
    dim: int,
    max_period: float = 10000,
    repeat_only: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return `[b, dim]`, the `timestep_features` of the timesteps: cosines, then sines.

    Args:
        timesteps: `[b]`, integers or floats.
        dim: the number of features. If it is odd, the last one is zero.
        max_period: sets the lowest frequency.
        repeat_only: whether every feature is just the timestep.
        dtype: the dtype of the result. It is computed in at least float32.
    """
    if repeat_only:
        return timesteps[..., None].expand(*timesteps.shape, dim).to(dtype)
    wide = timesteps.to(torch.promote_types(dtype, torch.float32))
    return F.pad(timestep_features(wide, dim - dim % 2, max_period), (0, dim % 2)).to(dtype)


class TimeStepEmbedding(ParallelLayer):
    """Two linear layers with SiLU between them, applied to `timestep_embedding`.

    The layers are `time_embed.0` and `time_embed.2`.

    Args:
        hidden_size: the number of sinusoidal features.
        time_embed_dim: the width of the output. None means `hidden_size`.
        max_period: as for `timestep_embedding`.
        repeat_only: as for `timestep_embedding`.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        hidden_size: int,
        time_embed_dim: int | None = None,
        max_period: float = 10000,
        repeat_only: bool = False,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.hidden_size, self.max_period, self.repeat_only = hidden_size, max_period, repeat_only
        self.time_embed_dim = hidden_size if time_embed_dim is None else time_embed_dim
        self.time_embed = silu_mlp(hidden_size, self.time_embed_dim, self.parallel)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the parameters."""
        return next(self.parameters()).dtype

    def forward(self, timesteps: Tensor) -> Tensor:
        """Map `[b]` to `[b, time_embed_dim]` in the layer's dtype."""
        options = (self.max_period, self.repeat_only, self.dtype)
        return self.time_embed(timestep_embedding(timesteps, self.hidden_size, *options))
