"""Attention among the pixels of each frame, as in the middle of a VAE."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from mindspeed_mm import backends
from mindspeed_mm.models.common.conv import CausalConv3d
from mindspeed_mm.models.common.frames import check_video, per_frame
from mindspeed_mm.models.common.vae_arguments import Sizes, check_keeps_size, check_same_channels


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over the last two dims of `[b, c, ..., height, width]`, with one head of size `c`."""
    pixels = [x.movedim(1, -1).flatten(-3, -2).flatten(0, -3).contiguous() for x in (q, k, v)]
    if (
        has_torch_function_unary(q) and type(q) is not Tensor
    ):  # as under `parallelize`, whose rules know torch's functions
        query, key, value = (x.unsqueeze(1) for x in pixels)
        out = F.scaled_dot_product_attention(query, key, value)
    else:
        query, key, value = (x.transpose(0, 1).unsqueeze(2) for x in pixels)  # [s, frames, 1, c]
        out = backends.attention(query, key, value).transpose(0, 1)
    return out.reshape(q.movedim(1, -1).shape).movedim(-1, 1)


class _PixelAttention(nn.Module):
    def __init__(self, norm: nn.Module, conv: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.norm = norm
        self.q, self.k, self.v, self.proj_out = conv(), conv(), conv(), conv()

    def _residual(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.proj_out(_attend(self.q(normed), self.k(normed), self.v(normed)))


class Conv2dAttnBlock(_PixelAttention):
    """A group norm, then one head of attention among an image's pixels, added to the input.

    It takes whole tensors, and sends nothing. The state dict has `norm`, `q`, `k`, `v` and
    `proj_out`.

    Args:
        in_channels: the input's channels, which are also the head's size.
        out_channels: must equal `in_channels`.
        num_groups: the norm's groups.
        eps: added to the norm's variance.
        kernel_size: that of the four projections. It must be `2 * padding + 1`.
        stride: must be 1.
        padding: the zeros on each side of height and width.
        affine: whether the norm has parameters.
        use_sdp_attention: changes no result. The device's fused kernel is always used.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_groups: int = 32,
        eps: float = 1e-6,
        kernel_size: int | tuple[int, int] = 1,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        affine: bool = True,
        use_sdp_attention: bool = False,
    ) -> None:
        check_same_channels(in_channels, out_channels)
        check_keeps_size(kernel_size, stride, padding, dims=2)
        conv = partial(nn.Conv2d, in_channels, out_channels, kernel_size, padding=padding)
        super().__init__(nn.GroupNorm(num_groups, in_channels, eps, affine), conv)

    def forward(self, x: Tensor) -> Tensor:
        """Transform `[b, c, height, width]`, or each frame of `[b, c, frames, height, width]`."""
        return per_frame(self._residual, x)


class CausalConv3dAttnBlock(_PixelAttention):
    """A group norm of a video, then one head of attention within each frame, added to the input.

    The norm's statistics cover all frames, so despite its name the block is not causal. It takes
    whole tensors, and sends nothing. The state dict has `norm`, `q.conv`, `k.conv`, `v.conv` and
    `proj_out.conv`.

    Args:
        in_channels: the input's channels, which are also the head's size.
        out_channels: must equal `in_channels`.
        kernel_size: that of the four projections: 1, or `(frames, 1, 1)`.
        stride: must be 1.
        num_groups: the norm's groups.
        eps: added to the norm's variance.
        affine: whether the norm has parameters.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 1,
        stride: Sizes = 1,
        num_groups: int = 32,
        eps: float = 1e-6,
        affine: bool = True,
    ) -> None:
        check_same_channels(in_channels, out_channels)
        check_keeps_size(kernel_size, stride, 0, dims=3)
        conv = partial(CausalConv3d, in_channels, out_channels, kernel_size)
        super().__init__(nn.GroupNorm(num_groups, in_channels, eps, affine), conv)

    def forward(self, x: Tensor) -> Tensor:
        """Transform `[b, c, frames, height, width]` to the same shape."""
        check_video(x)
        return self._residual(x)
