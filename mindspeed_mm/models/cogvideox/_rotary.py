"""Make the RoPE table that diffusers' pipelines would pass, so that no client has to send one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models.common.patches import patch_grid
from mindspeed_mm.models.common.rotary import RotaryEmbedding

from ._config import CogVideoXConfig


def with_rotary_table(config: CogVideoXConfig, request: dict[str, Any]) -> dict[str, Any]:
    latents, width = request["hidden_states"], config.attention_head_dim
    grid = patch_grid(latents.transpose(1, 2), config.patch)
    axes = [torch.arange(size, dtype=torch.float32) for size in grid]
    if config.patch_size_t is None:
        axes[1:] = _fitted(config, *grid[1:])
    rope = RotaryEmbedding((width // 4, width // 8 * 3, width // 8 * 3), interleaved=True)
    table = rope.table(torch.cartesian_prod(*axes).to(latents.device))
    return request | {"image_rotary_emb": table[:, 0].unbind(1)}


def _fitted(config: CogVideoXConfig, rows: int, columns: int) -> list[Tensor]:
    """Version 1.0 scales a frame until it fits into the trained one, and centres it there."""
    height, width = (n // config.patch_size for n in (config.sample_height, config.sample_width))
    if rows / columns > height / width:
        scaled = height, round(height / rows * columns)
    else:
        scaled = round(width / columns * rows), width
    axes = []
    for count, size, trained in zip((rows, columns), scaled, (height, width), strict=True):
        start = round((trained - size) / 2)
        axes.append(torch.linspace(start, (start + size) * (count - 1) / count, count))
    return axes
