"""Run a token-wise function tile by tile, so that its wide intermediates exist for one tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.parallel import Partition, recompute

__all__ = ["set_tile_tokens"]


def set_tile_tokens(model: nn.Module, tile_tokens: int | None) -> None:
    """Make every `FeedForward` and `VocabParallelHead` in a model work in tiles of tokens.

    Their widest activations then exist for one tile at a time. The results stay the same, and
    backward computes each tile again. Set the same value on all ranks.

    Args:
        model: a module that holds at least one such layer.
        tile_tokens: about how many tokens make a tile, counted over the batch. None turns tiles
            off.
    """
    check_tile_tokens(tile_tokens)
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "tile_tokens")]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no FeedForward and no VocabParallelHead, so nothing in "
            "it can be computed in tiles."
        )
    for layer in layers:
        layer.tile_tokens = tile_tokens


def check_tile_tokens(tile_tokens: int | None) -> None:
    if tile_tokens is not None and not (isinstance(tile_tokens, int) and tile_tokens >= 1):
        raise ValueError(f"tile_tokens={tile_tokens!r} must be 1 or more, or None for no tiles.")


def check_repeatable(module: nn.Module) -> None:
    """FSDP gathers a unit at each call, so ranks with unequal numbers of tiles would hang."""
    for unit in module.modules():
        if hasattr(unit, "unshard"):
            raise ValueError(
                f"{type(unit).__name__} is called once per tile, so it cannot be an FSDP unit of "
                "its own. Leave it out of fully_shard's blocks, or set tile_tokens=None."
            )
        if getattr(unit, "drops", False):
            raise ValueError(
                "An adapter with dropout would draw once per tile, and ranks have unequal numbers "
                "of tiles. Set tile_tokens=None, or the adapter's dropout to 0."
            )


def count_tiles(tokens: int, tile_tokens: int) -> int:
    """A rank without tokens runs one empty tile, so that its weights still get a gradient."""
    return max(-(-tokens // tile_tokens), 1)


def run_tile(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function`, and keep only its arguments: backward computes the rest again."""
    return recompute(function, *args, keep_attention=False)


def split_tiles(x: Tensor, dim: int, count: int) -> tuple[Tensor, ...]:
    # Not tensor_split, whose backward fills a tensor of the full size for every tile.
    return x.split(list(Partition.balanced(x.shape[dim], count).sizes), dim)
