"""Modulate some of a block's tokens by a second condition."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.modulation import spread
from mindspeed_mm.parallel import Partition

Second = tuple[Tensor, Tensor] | None  # a condition per sample, and the tokens that take it


def named_conditions(condition: Tensor, second: Second) -> dict[str, Tensor]:
    """Return what a block's check compares between the ranks."""
    if second is None:
        return {"condition": condition}
    return {"condition": condition, "second condition": second[0], "choice of tokens": second[1]}


def modulation_values(
    modulation: nn.Module, condition: Tensor, second: Second, partition: Partition, dim: int
) -> tuple[Tensor, ...]:
    """Return the shifts, scales and gates, each of which broadcasts against the tokens."""
    if second is None:
        return spread(modulation(condition, partition=partition), dim)
    other, chosen = second
    if condition.dim() != 2 or other.shape != condition.shape or chosen.dim() != 3:
        raise ValueError(
            f"second_condition has the shapes {list(other.shape)} and {list(chosen.shape)}, and "
            f"the condition {list(condition.shape)}. Pass two conditions of [batch, width], and a "
            "choice with three axes like the tokens'."
        )
    both = modulation(torch.cat([other, condition]), partition=partition).chunk(2)
    pairs = zip(*(spread(values, dim) for values in both), strict=True)
    return tuple(torch.where(chosen, theirs, usual) for theirs, usual in pairs)
