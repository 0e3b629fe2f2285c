"""The last layers of diffusion transformers, which turn tokens into patches."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.normalize import LayerNorm
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.random.weights import init_normal_

from ._modulation import modulate, t2i_modulate


class _PatchHead(ParallelLayer):
    def __init__(self, hidden_size: int, features: int, parallel: ParallelContext | None) -> None:
        super().__init__(parallel, sequence_dim=1)
        self.norm_final = LayerNorm(hidden_size, 1e-6, elementwise_affine=False)
        self.linear = nn.Linear(hidden_size, features, dtype=self.parallel.params_dtype)


class FinalLayer(_PatchHead):
    """DiT's head: a layer norm that a condition modulates, then a linear layer.

    The state dict has `linear` and `adaLN_modulation.1`, each with a `weight` and a `bias`. All are
    replicated.

    Args:
        hidden_size: the width of the tokens and of the condition.
        num_patch: the number of positions in a patch.
        out_channels: the number of channels at each position.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        hidden_size: int,
        num_patch: int,
        out_channels: int,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(hidden_size, num_patch * out_channels, parallel)
        self.adaLN_modulation = nn.Sequential(
            nn.SiLU(), nn.Linear(hidden_size, 2 * hidden_size, dtype=self.parallel.params_dtype)
        )

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        """Project any of the tokens. Nothing is sent.

        Args:
            x: `[b, s, hidden_size]`.
            c: `[b, hidden_size]`, the condition.

        Returns:
            `[b, s, num_patch out_channels]`.
        """
        return self.linear(modulate(self.norm_final, x, *self.adaLN_modulation(c).chunk(2, 1)))


class T2IFinalLayer(_PatchHead):
    """PixArt's head, whose shift and scale are a learned table plus the timestep's embedding.

    The state dict has `scale_shift_table`, `[2, hidden_size]`, `linear.weight` and `linear.bias`.
    All are replicated.

    Args:
        hidden_size: the width of the tokens and of the timestep's embedding.
        num_patch: the number of positions in a patch.
        out_channels: the number of channels at each position.
        d_t: the default of `T` in `forward`.
        d_s: the default of `S` in `forward`.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        hidden_size: int,
        num_patch: int,
        out_channels: int,
        d_t: int | None = None,
        d_s: int | None = None,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(hidden_size, num_patch * out_channels, parallel)
        self.out_channels, self.d_t, self.d_s = out_channels, d_t, d_s
        table = torch.empty(2, hidden_size, dtype=self.parallel.params_dtype)
        self.scale_shift_table = nn.Parameter(table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the table with a variance of `1 / hidden_size`."""
        init_normal_(self, "scale_shift_table", self.linear.in_features**-0.5)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        x_mask: Tensor | None = None,
        t0: Tensor | None = None,
        T: int | None = None,
        S: int | None = None,
    ) -> Tensor:
        """Project any of the tokens. Nothing is sent.

        Args:
            x: `[b, s, hidden_size]`.
            t: `[b, hidden_size]`, the embedding of the timestep.
            x_mask: `[b, s, hidden_size or 1]` by token, or `[b, T]` by frame. Where it is 0, the
                modulated token is normalised again and modulated by `t0`, as in Open-Sora.
            t0: `[b, hidden_size]`, the embedding of timestep 0. `x_mask` requires it.
            T: the number of frames in `x`, for a mask by frame. None takes it from the mask.
            S: the number of tokens in a frame, for a mask by frame. None means `s / T`.

        Returns:
            `[b, s, num_patch out_channels]`.
        """
        x = self._modulated(x, t)
        if x_mask is None:
            return self.linear(x)
        if t0 is None:
            raise ValueError("x_mask was given without t0. Pass the embedding of timestep 0 too.")
        if x_mask.dim() == 2:
            x_mask = _by_token(x_mask, x.shape[1], T or self.d_t, S or self.d_s)
        return self.linear(torch.lerp(self._modulated(x, t0), x, x_mask.to(x.dtype)))

    def _modulated(self, x: Tensor, t: Tensor) -> Tensor:
        return t2i_modulate(self.norm_final(x), *(self.scale_shift_table + t[:, None]).chunk(2, 1))


def _by_token(mask: Tensor, length: int, frames: int | None, per_frame: int | None) -> Tensor:
    frames = frames or mask.shape[1]
    per_frame = per_frame or length // frames
    if mask.shape[1] != frames or frames * per_frame != length:
        raise ValueError(
            f"x_mask is {list(mask.shape)}, but T={frames} frames of S={per_frame} tokens must "
            f"match it and the {length} tokens of x. Pass a mask by token, [b, {length}, 1]."
        )
    return mask.repeat_interleave(per_frame, 1)[..., None]
