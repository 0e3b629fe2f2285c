"""Rules for operators that draw random numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel.exchanges.tokens import TokenAxes
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.random.hashing import Cut, bits_at, drop
from mindspeed_mm.stock.tensors.movement import positions_of

from ._table import Operator, require, rule, sharded


@rule("F.dropout")
def dropout(
    _: Operator, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The mask is that of our `Dropout`, a function of each element's global index."""
    require(0 <= p <= 1)
    if not (training and p):
        return x
    x = sharded(x)
    cut = Cut(x.dispatcher.parallel, TokenAxes(x.group, ALONE), x.sharded_dim)
    bits = bits_at(x.local, cut, x.length, positions_of(x.ownership, x.group.rank).index)
    result = x.result(drop(x.local, bits, p))
    return x.copy_(result) if inplace else result


@rule("F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout")
def other_dropout(
    _: Operator, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    require(p == 0 or not training)
    return x


@rule("rand_like randn_like randint_like")
def draw_like(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Every rank draws the full tensor, as one device would."""
    x = sharded(x)
    return func(torch.empty(x.shape, dtype=x.dtype, device=x.device), *args, **kwargs)
