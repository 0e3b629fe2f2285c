"""Cut the operands of one operator to the same positions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mindspeed_mm.stock.tensors.operands import full, local_part
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._table import NoRule, require


def leader(*operands: object) -> Sharded:
    """Return the operand whose sharding the others take. It is the largest, so the least moves."""
    candidates = [x for x in operands if isinstance(x, Sharded)]
    if not candidates:
        raise NoRule
    return candidates[0] if len(candidates) == 1 else max(candidates, key=lambda x: x.shape.numel())


def matched(x: Tensor, dim: int, lead: Sharded) -> Tensor:
    """Return the positions of a dim of `x` that this rank holds of the leader."""
    require(x.shape[dim] == lead.length)
    return local_part(x, dim, lead.ownership, lead.group.rank)


def broadcast(x: Any, lead: Sharded) -> Any:
    """Do `matched` for an operand that broadcasts against the leader."""
    if not isinstance(x, Tensor):
        return x
    if x is lead:
        return lead.local
    dim = lead.sharded_dim + x.ndim - lead.ndim
    return full(x) if dim < 0 or x.shape[dim] == 1 != lead.length else matched(x, dim, lead)
