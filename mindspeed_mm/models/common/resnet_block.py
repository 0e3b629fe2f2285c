"""Residual blocks for video VAEs. They take whole tensors, and send nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .activations import get_activation_layer
from .conv import CausalConv3d
from .frames import check_video, per_frame
from .normalize import normalize
from .vae_arguments import Sizes, causal_init_method, check_keeps_size

__all__ = ["ResnetBlock2D", "ResnetBlock3D"]


def _norm(channels: int, num_groups: int, eps: float, affine: bool, norm_type: str) -> nn.Module:
    if norm_type not in ("groupnorm", "aelayernorm"):
        raise ValueError(
            f"norm_type={norm_type!r} does not normalise the channels. "
            "Use 'groupnorm' or 'aelayernorm'."
        )
    # Like the convolutions, it ignores params_dtype: a VAE often has a dtype of its own.
    return normalize(channels, num_groups, eps, affine, norm_type).to(torch.get_default_dtype())


class _ResnetBlock(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        conv: Callable[..., nn.Module],
        norm: Callable[[int], nn.Module],
        activation: nn.Module,
        dropout: float,
        conv_shortcut: bool,
    ) -> None:
        super().__init__()
        out_channels = in_channels if out_channels is None else out_channels
        self.in_channels, self.out_channels = in_channels, out_channels
        self.use_conv_shortcut = conv_shortcut
        self.norm1 = norm(in_channels)
        self.conv1 = conv(in_channels, out_channels)
        self.norm2 = norm(out_channels)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = conv(out_channels, out_channels)
        self.activation = activation
        if in_channels != out_channels and conv_shortcut:
            self.conv_shortcut = conv(in_channels, out_channels)
        elif in_channels != out_channels:
            self.nin_shortcut = conv(in_channels, out_channels, kernel_size=1, padding=0)

    def _residual(self, x: Tensor) -> Tensor:
        hidden = self.conv1(self.activation(self.norm1(x)))
        hidden = self.conv2(self.dropout(self.activation(self.norm2(hidden))))
        if self.in_channels != self.out_channels:
            x = self.conv_shortcut(x) if self.use_conv_shortcut else self.nin_shortcut(x)
        return x + hidden


class ResnetBlock2D(_ResnetBlock):
    """Two rounds of norm, activation and 2D convolution, added to the input.

    The state dict has `norm1`, `conv1`, `norm2` and `conv2`. If the channels change, it also has
    `nin_shortcut` or `conv_shortcut`.

    Args:
        dropout: the probability of torch's dropout before the second convolution.
        in_channels: the input's channels.
        out_channels: the output's channels. None means `in_channels`.
        kernel_size: must be `2 * padding + 1`.
        stride: must be 1.
        padding: the zeros on each side of height and width.
        conv_shortcut: whether a shortcut that changes the channels has the full kernel, not 1 x 1.
        num_groups: the groups of a group norm.
        eps: added to the norms' variance.
        affine: whether the norms have parameters.
        norm_type: "groupnorm", or "aelayernorm" for a layer norm over each pixel's channels.
        act_type: a name that `get_activation_layer` knows.
    """

    def __init__(
        self,
        dropout: float,
        in_channels: int,
        out_channels: int | None,
        kernel_size: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 1,
        conv_shortcut: bool = False,
        num_groups: int = 32,
        eps: float = 1e-6,
        affine: bool = True,
        norm_type: str = "groupnorm",
        act_type: str = "silu",
    ) -> None:
        check_keeps_size(kernel_size, stride, padding, dims=2)
        conv = partial(nn.Conv2d, kernel_size=kernel_size, padding=padding)
        norm = partial(_norm, num_groups=num_groups, eps=eps, affine=affine, norm_type=norm_type)
        activation = get_activation_layer(act_type)()
        super().__init__(in_channels, out_channels, conv, norm, activation, dropout, conv_shortcut)

    def forward(self, x: Tensor) -> Tensor:
        """Transform `[b, c, height, width]`, or each frame of `[b, c, frames, height, width]`."""
        return per_frame(self._residual, x)


class ResnetBlock3D(_ResnetBlock):
    """Two rounds of norm, SiLU and `CausalConv3d`, added to the input.

    A group norm's statistics cover all frames, so the block is causal only with "aelayernorm". The
    state dict has `norm1`, `conv1.conv`, `norm2` and `conv2.conv`. If the channels change, it also
    has `nin_shortcut.conv` or `conv_shortcut.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels. None means `in_channels`.
        kernel_size: one size or three. In height and width it must be `2 * padding + 1`.
        stride: must be 1.
        padding: the zeros on each side of height and width: one number, or `(0, height, width)`.
        num_groups: the groups of a group norm.
        eps: added to the norms' variance.
        affine: whether the norms have parameters.
        conv_shortcut: whether a shortcut that changes the channels has the full kernel, not 1.
        dropout: the probability of torch's dropout before the second convolution.
        norm_type: "groupnorm", or "aelayernorm" for a layer norm over each pixel's channels.
        conv_type: "CausalConv3d", or "WfCausalConv3d", which only starts with a random bias.
        enable_vae_cp: must be False.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 1,
        num_groups: int = 32,
        eps: float = 1e-6,
        affine: bool = True,
        conv_shortcut: bool = False,
        dropout: float = 0,
        norm_type: str = "groupnorm",
        conv_type: str = "CausalConv3d",
        enable_vae_cp: bool = False,
    ) -> None:
        check_keeps_size(kernel_size, stride, padding, dims=3)
        init = causal_init_method(conv_type, enable_vae_cp)
        conv = partial(CausalConv3d, kernel_size=kernel_size, init_method=init, padding=padding)
        norm = partial(_norm, num_groups=num_groups, eps=eps, affine=affine, norm_type=norm_type)
        super().__init__(in_channels, out_channels, conv, norm, nn.SiLU(), dropout, conv_shortcut)

    def forward(self, x: Tensor) -> Tensor:
        """Transform `[b, c, frames, height, width]`. Only the number of channels changes."""
        check_video(x)
        return self._residual(x)
