"""The layouts that the factors of all experts have in PEFT's files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ._layers import Stack
from .adapters import Options


class Factors(NamedTuple):
    options: Options
    down: Tensor
    up: Tensor


def flattened(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[E r, in]` and `[out, r E]`. The expert is outermost in one, innermost in the other.

    Args:
        down: `[E, r, in]`.
        up: `[E, out, r]`.
    """
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)


def stacked(flat: Factors, experts: int) -> Factors:
    """Undo `flattened`."""
    down, up = flat.down.unflatten(0, (experts, -1)), flat.up.unflatten(1, (-1, experts))
    return Factors(flat.options, down, up.permute(2, 0, 1))


def joined(stack: Stack, pieces: Mapping[tuple[int, int], Factors]) -> Factors:
    """Return one adapter that does what those of single experts do.

    The parts' ranks add up, and `up` is block-diagonal. What the file lacks is zero.

    Args:
        pieces: by the numbers of the part and of the expert.
    """
    ranks = [
        max((x.options.rank for (own, _), x in pieces.items() if own == part), default=0)
        for part in range(len(stack.parts))
    ]
    options = max((x.options for x in pieces.values()), key=lambda each: abs(each.scale))
    experts, height, width = stack.shape
    down = torch.zeros(experts, sum(ranks), width, dtype=options.dtype, device="cpu")
    up = down.new_zeros(experts, height, sum(ranks))
    for (part, expert), piece in pieces.items():
        start, (rank, scale, *_) = sum(ranks[:part]), piece.options
        down[expert, start : start + rank] = piece.down
        block = stack.parts[part].rows.of(up[expert], 0)[:, start : start + rank].copy_(piece.up)
        if scale != options.scale:
            block.mul_(scale / options.scale)
    return Factors(options._replace(rank=sum(ranks)), down, up)
