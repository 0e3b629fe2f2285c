"""Layers that resample each frame on its own."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.conv import CausalConv3d
from mindspeed_mm.models.common.frames import check_video, per_frame
from mindspeed_mm.models.common.vae_arguments import (
    Sizes,
    causal_init_method,
    per_dim,
    refuse_options,
)


def pad_far_edges(x: Tensor) -> Tensor:
    """Add zeros below and on the right, so that a kernel of 3 with stride 2 halves the size."""
    return F.pad(x, (0, 1, 0, 1))


def _frame_conv(
    in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, padding: int
) -> CausalConv3d:
    kernel, strides = (1, *per_dim("kernel_size", kernel_size, 2)), per_dim("stride", stride, 2)
    return CausalConv3d(in_channels, out_channels, kernel, stride=(1, *strides), padding=padding)


class Upsample(nn.Module):
    """Enlarge each frame by interpolation, then convolve it. The state dict has `conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        kernel_size: that of the 2D convolution.
        stride: that of the 2D convolution.
        padding: that of the 2D convolution.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 1,
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding)

    def forward(self, x: Tensor, scale_factor: float = 2.0, mode: str = "nearest") -> Tensor:
        """Enlarge the height and the width.

        Args:
            x: `[b, c, height, width]` or `[b, c, frames, height, width]`.
            scale_factor: the factor of both sizes.
            mode: a 2D mode of `torch.nn.functional.interpolate`.
        """
        return per_frame(lambda y: self.conv(F.interpolate(y, None, scale_factor, mode)), x)


class Downsample(nn.Module):
    """Halve each frame with a 2D convolution of stride 2. The state dict has `conv`.

    The frame first gets one row of zeros below, and one column on the right.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        kernel_size: that of the convolution.
        undown: whether to keep the size instead, with a stride and a padding of 1.
        conv_type: "CausalConv3d" or "WfCausalConv3d". They differ in nothing here.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        undown: bool = False,
        *,
        conv_type: str = "CausalConv3d",
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        causal_init_method(conv_type)  # only to check the name
        self.undown = undown
        stride, padding = (1, 1) if undown else (2, 0)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding)

    def forward(self, x: Tensor) -> Tensor:
        """Shrink `[b, c, height, width]`, or each frame of `[b, c, frames, height, width]`."""
        return per_frame(lambda y: self.conv(y if self.undown else pad_far_edges(y)), x)


class SpatialDownsample2x(nn.Module):
    """`Downsample` with the weight of a 3D convolution. The state dict has `conv.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        kernel_size: one size, or those of height and width.
        stride: one stride, or those of height and width.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = (3, 3),
        stride: Sizes = (2, 2),
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.conv = _frame_conv(in_channels, out_channels, kernel_size, stride, padding=0)

    def forward(self, x: Tensor) -> Tensor:
        """Halve the last two dims of `[b, c, frames, height, width]`, rounding down."""
        check_video(x)
        return self.conv(pad_far_edges(x))


class SpatialUpsample2x(nn.Module):
    """`Upsample` with the weight of a 3D convolution. The state dict has `conv.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        kernel_size: one size, or those of height and width. The padding is always 1.
        stride: one stride, or those of height and width.
        unup: whether to skip the enlargement, and only convolve.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = (3, 3),
        stride: Sizes = (1, 1),
        unup: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.unup = unup
        self.conv = _frame_conv(in_channels, out_channels, kernel_size, stride, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """Double the last two dims of `[b, c, frames, height, width]`."""
        check_video(x)
        if not self.unup:
            x = F.interpolate(x.flatten(1, 2), scale_factor=2.0).unflatten(1, x.shape[1:3])
        return self.conv(x)
