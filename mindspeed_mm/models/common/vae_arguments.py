"""Checks of the arguments that the VAE blocks share. Internal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

Sizes = int | Sequence[int]


def per_dim(name: str, sizes: Sizes, dims: int) -> Any:
    """Return a tuple with one size for each dim."""
    result = (sizes,) * dims if isinstance(sizes, int) else tuple(sizes)
    if len(result) != dims:
        raise ValueError(f"{name}={sizes} must be one number, or {dims} of them.")
    return result


def refuse_options(module: nn.Module, options: Mapping[str, object]) -> None:
    if options:
        given = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise TypeError(
            f"{type(module).__name__} does not support {given}. MindSpeed-MM ignores such "
            "keywords, so remove them to get its results."
        )


def causal_init_method(conv_type: str, enable_vae_cp: bool = False) -> str | None:
    """Return the `init_method` with which `CausalConv3d` acts as the given type of convolution."""
    if enable_vae_cp:
        raise ValueError(
            "enable_vae_cp=True is not offered, because the VAE blocks do not communicate. "
            "Pass False, and call mindspeed_mm.parallelize on the VAE to shard its video."
        )
    if conv_type not in ("CausalConv3d", "WfCausalConv3d"):
        raise ValueError(f"conv_type={conv_type!r} must be 'CausalConv3d' or 'WfCausalConv3d'.")
    return "random" if conv_type == "CausalConv3d" else None


def check_same_channels(in_channels: int, out_channels: int) -> None:
    if in_channels != out_channels:
        raise ValueError(
            f"in_channels={in_channels} and out_channels={out_channels} must be equal, because "
            "the block adds its input to its result. Change the channels in another layer."
        )


def check_keeps_size(kernel_size: Sizes, stride: Sizes, padding: Sizes | str, dims: int) -> None:
    """Refuse a convolution whose output could not be added to its input. Time is padded for it."""
    kernel = per_dim("kernel_size", kernel_size, dims)[-2:]
    if isinstance(padding, str):
        fits = padding == "same" or kernel == (1, 1)
    else:
        fits = kernel == tuple(2 * p + 1 for p in per_dim("padding", padding, dims)[-2:])
    if not fits or set(per_dim("stride", stride, dims)) != {1}:
        raise ValueError(
            f"kernel_size={kernel_size}, stride={stride} and padding={padding} change the size, "
            "but the block adds its input to its result. Use a stride of 1, and a kernel of "
            "2 * padding + 1 in height and width."
        )
