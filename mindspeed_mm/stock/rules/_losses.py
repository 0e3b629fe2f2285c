"""Rules for losses, so that no logits are gathered."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.stock.tensors.movement import add_up
from mindspeed_mm.stock.tensors.operands import full

from ._broadcasting import matched
from ._table import Operator, none_sharded, require, rule, sharded


@rule("F.cross_entropy F.nll_loss")
def class_loss(
    func: Operator,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    logits = sharded(logits)
    require(logits.sharded_dim != 1 and logits.ndim > 1 and not target.is_floating_point())
    require(none_sharded(weight) and target.shape == (logits.shape[0], *logits.shape[2:]))
    require(options.get("size_average") is None and options.get("reduce") is None)
    require(reduction in ("none", "sum", "mean"))
    dim = max(logits.sharded_dim - 1, 0)
    own = matched(target, dim, logits)
    losses = func(logits.local, own, weight, ignore_index=ignore_index, reduction="none", **options)
    if reduction == "none":
        return logits.result(losses, dim)
    terms = [losses]
    if reduction == "mean":
        counts = own != ignore_index
        terms.append(counts if weight is None else full(weight)[own.long() * counts] * counts)
    wide = at_least_float32(losses.dtype)
    totals = add_up(torch.stack([term.sum(dtype=wide) for term in terms]), logits.group)
    return (totals[0] / totals[1] if reduction == "mean" else totals[0]).to(losses.dtype)
