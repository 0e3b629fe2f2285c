"""Rules for operators that join tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from mindspeed_mm.stock.tensors.operands import local_part
from mindspeed_mm.stock.tensors.ownership import Ownership
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._broadcasting import leader, matched
from ._table import Operator, dim_of, require, rule


@rule("cat concat concatenate")
def cat(func: Operator, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    lead = leader(*tensors)
    # torch skips a vector of no elements, with which a KV cache starts, but for its dtype.
    skipped = [x for x in tensors if x.shape == (0,) and not isinstance(x, Sharded)]
    tensors = [x for x in tensors if not any(x is each for each in skipped)]
    require(all(x.ndim == lead.ndim for x in tensors))
    if (dim := dim_of(lead, dim)) != lead.sharded_dim:
        parts = [matched(x, lead.sharded_dim, lead) for x in tensors]
        return lead.result(func([*skipped, *parts], dim))
    # A rank's slice may be a vector of no elements too, so torch would not check these.
    require(len({(x.shape[:dim], x.shape[dim + 1 :]) for x in tensors}) == 1)
    ownerships = [_ownership(x, dim, lead) for x in tensors]
    parts = [
        local_part(x, dim, ownership, lead.group.rank)
        for x, ownership in zip(tensors, ownerships, strict=True)
    ]
    return lead.result(func([*skipped, *parts], dim), ownership=Ownership.joined(*ownerships))


def _ownership(x: Tensor, dim: int, lead: Sharded) -> Ownership:
    """A replicated part, such as the prompt of a joint attention, is distributed evenly."""
    if isinstance(x, Sharded) and x.sharded_dim == dim:
        return x.ownership
    return Ownership.balanced(x.shape[dim], lead.group.size)


@rule("stack")
def stack(func: Operator, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    lead = leader(*tensors)
    require(all(x.shape == lead.shape for x in tensors))
    dim = dim_of(lead, dim, extra=1)
    local = func([matched(x, lead.sharded_dim, lead) for x in tensors], dim)
    return lead.result(local, lead.sharded_dim + (dim <= lead.sharded_dim))
