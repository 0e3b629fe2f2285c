"""Build the feed-forward layer of a diffusion block."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.models.common.ffn import FeedForward


def feed_forward(
    dim: int, inner: int, activation: str, bias: bool, dropout: float, options: dict[str, Any]
) -> FeedForward:
    return FeedForward(
        dim, dropout=dropout, activation_fn=activation, inner_dim=inner, bias=bias, **options
    )
