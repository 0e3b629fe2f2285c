"""Convolutions for video VAEs. They take whole tensors, and send nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .frames import per_frame, repeat_first_frame
from .vae_arguments import Sizes, per_dim, refuse_options

__all__ = ["CausalConv3d", "Conv2d"]


class Conv2d(nn.Conv2d):
    """A `torch.nn.Conv2d` that also takes videos, frame by frame.

    The arguments and the state dict are those of torch, but `kernel_size` defaults to 3.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `[b, c, height, width]`, or each frame of `[b, c, frames, height, width]`."""
        return super().forward(x) if x.dim() == 3 else per_frame(super().forward, x)


class _Conv3d(nn.Conv3d):
    """It initialises itself, since under FSDP only a parameter's owner sees the full tensor."""

    def __init__(self, init_method: str | None, *args: Any, **options: Any) -> None:
        self.init_method = init_method
        super().__init__(*args, **options)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.init_method == "zero":
            self.weight.zero_()
        elif self.init_method == "avg":
            identity = torch.eye(self.in_channels, out=self.weight.new_empty(0))
            self.weight.copy_(identity[:, :, None, None, None] / self.kernel_size[0])
        if self.init_method and self.bias is not None:
            self.bias.zero_()


class CausalConv3d(nn.Module):
    """A 3D convolution in which no frame reads a later one.

    Time is padded at the front with copies of the first frame, so an image is a video of one frame.
    The state dict has `conv.weight` and `conv.bias`.

    Args:
        in_channels: the input's channels.
        out_channels: the output's channels.
        kernel_size: one size, or those of time, height and width.
        init_method: the initial weight. "random" is torch's, "zero" is zeros, and "avg" averages
            each channel over time. All three start the bias at zero. None keeps torch's bias too.
        stride: one stride, or those of time, height and width.
        padding: the zeros on each side of height and width: one number, or `(0, height, width)`.
        bias: whether to add a bias.
        **kwargs: refused. MindSpeed-MM ignores them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        init_method: str | None = "random",
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        bias: bool = True,
        **kwargs: object,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_dim("kernel_size", kernel_size, 3)
        self.time_kernel_size = self.kernel_size[0]
        self._check_init_method(init_method)
        in_time, *in_space = per_dim("padding", padding, 3)
        if in_time and not isinstance(padding, int):
            raise ValueError(
                f"padding={padding} pads time, which a causal convolution does by itself. "
                f"Pass {(0, *in_space)}."
            )
        window = (self.kernel_size, per_dim("stride", stride, 3), (0, *in_space))
        self.conv = _Conv3d(init_method, in_channels, out_channels, *window, bias=bias)

    def _check_init_method(self, init_method: str | None) -> None:
        if init_method and init_method not in ("random", "zero", "avg"):
            raise ValueError(
                f"init_method={init_method!r} must be 'random', 'zero', 'avg' or None. "
                "Pass stride and padding by keyword."
            )
        temporal = self.kernel_size[1:] == (1, 1) and self.in_channels == self.out_channels
        if init_method == "avg" and not temporal:
            raise ValueError(
                f"init_method='avg' cannot map {self.in_channels} channels to {self.out_channels} "
                f"with kernel_size={self.kernel_size}. Use equal channels and a kernel (n, 1, 1)."
            )

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `[b, c, frames, height, width]` to `ceil(frames / stride)` frames."""
        return self.conv(repeat_first_frame(x, self.time_kernel_size - 1))
