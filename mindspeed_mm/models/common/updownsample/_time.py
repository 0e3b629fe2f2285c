"""Layers that change the number of frames."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.conv import CausalConv3d
from mindspeed_mm.models.common.frames import check_video, repeat_first_frame
from mindspeed_mm.models.common.vae_arguments import (
    Sizes,
    causal_init_method,
    check_keeps_size,
    check_same_channels,
    per_dim,
    refuse_options,
)

from ._space import pad_far_edges

_LARGEST_LIKELY_STRIDE = 8


def _average_frames(x: Tensor, window: int, stride: int) -> Tensor:
    return F.avg_pool2d(x.flatten(3), (window, 1), (stride, 1)).unflatten(3, x.shape[3:])


def _double_frames(x: Tensor, in_space: int = 1) -> Tensor:
    """Interpolate `n + 1` frames to `2 n + 1`. The first stands for an image, so it stays one."""
    check_video(x)

    def enlarge(frames: Tensor, in_time: int) -> Tensor:
        return F.interpolate(frames, scale_factor=(in_time, in_space, in_space), mode="trilinear")

    first = x[:, :, :1] if in_space == 1 else enlarge(x[:, :, :1], 1)
    return first if x.shape[2] == 1 else torch.cat([first, enlarge(x[:, :, 1:], 2)], dim=2)


class _Mixing(nn.Module):
    """A learned blend of a fixed resampling with a convolution."""

    def __init__(self, in_channels: int, out_channels: int, mix_factor: float) -> None:
        super().__init__()
        check_same_channels(in_channels, out_channels)
        self.initial_mix_factor = mix_factor
        self.mix_factor = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set `mix_factor` to its initial value."""
        nn.init.constant_(self.mix_factor, self.initial_mix_factor)

    def _mix(self, resampled: Tensor, convolved: Tensor) -> Tensor:
        share = self.mix_factor.sigmoid()
        return share * resampled + (1 - share) * convolved


class TimeDownsample2x(nn.Module):
    """Average each frame with those before it, and keep every second. It has no parameters.

    Args:
        kernel_size: the frames in an average. Copies of the first frame fill the earliest ones.
        stride: the step between the frames that are kept.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(self, kernel_size: int = 3, stride: int = 2, **kwargs: object) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        # MindSpeed-MM's encoder passes two channel counts to whichever sampler is configured.
        if kernel_size == stride > _LARGEST_LIKELY_STRIDE:
            raise ValueError(
                f"kernel_size={kernel_size} and stride={stride} look like channels, which "
                "TimeDownsample2x does not take. Build it without them."
            )
        self.kernel_size, self.stride = kernel_size, stride

    def forward(self, x: Tensor) -> Tensor:
        """Reduce `[b, c, frames, height, width]` to `ceil(frames / stride)` frames."""
        padded = repeat_first_frame(x, self.kernel_size - 1)
        return _average_frames(padded, self.kernel_size, self.stride)


class TimeUpsample2x(nn.Module):
    """Keep the first frame, and double the others by linear interpolation. It has no parameters.

    Args:
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(self, **kwargs: object) -> None:
        super().__init__()
        refuse_options(self, kwargs)

    def forward(self, x: Tensor) -> Tensor:
        """Extend `[b, c, frames, height, width]` to `2 * frames - 1` frames."""
        return _double_frames(x)


class TimeDownsampleRes2x(_Mixing):
    """A learned blend of `TimeDownsample2x` with a strided causal convolution.

    The state dict has `mix_factor` and `conv`.

    Args:
        in_channels: the input's channels.
        out_channels: must equal `in_channels`.
        kernel_size: the convolution's size in all three dims, and the frames in an average.
        stride: that of time, then 1 and 1.
        padding: 0, then `kernel_size // 2` twice.
        mix_factor: the initial logit of the average's share.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: Sizes = (2, 1, 1),
        padding: Sizes = (0, 1, 1),
        mix_factor: float = 2.0,
        **kwargs: object,
    ) -> None:
        super().__init__(in_channels, out_channels, mix_factor)
        refuse_options(self, kwargs)
        strides, paddings = per_dim("stride", stride, 3), per_dim("padding", padding, 3)
        half = kernel_size // 2
        if kernel_size % 2 == 0 or strides[1:] != (1, 1) or paddings != (0, half, half):
            raise ValueError(
                f"kernel_size={kernel_size}, stride={stride} and padding={padding} give the "
                "convolution another shape than the average. Use an odd kernel, a stride of "
                "(n, 1, 1), and a padding of (0, kernel_size // 2, kernel_size // 2)."
            )
        self.kernel_size, self.time_stride = kernel_size, strides[0]
        self.conv = nn.Conv3d(in_channels, out_channels, kernel_size, strides, paddings)

    def forward(self, x: Tensor) -> Tensor:
        """Reduce `[b, c, frames, height, width]` to `ceil(frames / stride)` frames."""
        x = repeat_first_frame(x, self.kernel_size - 1)
        return self._mix(_average_frames(x, self.kernel_size, self.time_stride), self.conv(x))


class TimeUpsampleRes2x(_Mixing):
    """A learned blend of the result of `TimeUpsample2x` with its causal convolution.

    The state dict has `mix_factor` and `conv.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: must equal `in_channels`.
        kernel_size: one size or three. In height and width it must be `2 * padding + 1`.
        padding: the zeros on each side of height and width.
        mix_factor: the initial logit of the interpolation's share.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        padding: Sizes = 1,
        mix_factor: float = 2.0,
        **kwargs: object,
    ) -> None:
        super().__init__(in_channels, out_channels, mix_factor)
        refuse_options(self, kwargs)
        check_keeps_size(kernel_size, 1, padding, dims=3)
        self.conv = CausalConv3d(in_channels, out_channels, kernel_size, padding=padding)

    def forward(self, x: Tensor) -> Tensor:
        """Extend `[b, c, frames, height, width]` to `2 * frames - 1` frames."""
        x = _double_frames(x)
        return self._mix(x, self.conv(x))


class Spatial2xTime2x3DDownsample(nn.Module):
    """Halve time, height and width with one causal convolution. The state dict has `conv.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        conv_type: "CausalConv3d", or "WfCausalConv3d", which only starts with a random bias.
        enable_vae_cp: must be False.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        conv_type: str = "CausalConv3d",
        enable_vae_cp: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        init_method = causal_init_method(conv_type, enable_vae_cp)
        self.conv = CausalConv3d(in_channels, out_channels, 3, init_method, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        """Halve `[b, c, frames, height, width]`. The frames round up, and the other two down."""
        check_video(x)
        return self.conv(pad_far_edges(x))


class Spatial2xTime2x3DUpsample(nn.Module):
    """Double time, height and width by trilinear interpolation, then convolve causally.

    The first frame is enlarged only in space. The state dict has `conv.conv`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(self, in_channels: int, out_channels: int, **kwargs: object) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.conv = CausalConv3d(in_channels, out_channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """Enlarge `[b, c, frames, height, width]`. The result has `2 * frames - 1` frames."""
        return self.conv(_double_frames(x, in_space=2))
