"""Run a token-wise function tile by tile, so that its wide intermediates exist for one tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def check_tile_tokens(tile_tokens: int | None) -> None:
    if tile_tokens is not None and not (isinstance(tile_tokens, int) and tile_tokens >= 1):
        raise ValueError(f"tile_tokens={tile_tokens!r} must be 1 or more, or None for no tiles.")


def count_tiles(tokens: int, tile_tokens: int) -> int:
    """A rank without tokens runs one empty tile, so that its weights still get a gradient."""
    return max(-(-tokens // tile_tokens), 1)


def run_tile(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function`, and keep only its arguments: backward computes the rest again."""
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False)
