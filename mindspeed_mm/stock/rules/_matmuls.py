"""Rules for matrix products."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from mindspeed_mm.stock.tensors.movement import add_up
from mindspeed_mm.stock.tensors.operands import full
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._broadcasting import broadcast, matched
from ._table import Operator, none_sharded, require, rule, sharded

Labels = Sequence[Hashable]  # a name for each dim; a dim that broadcasts is counted from the end


@rule("F.linear")
def linear(func: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x = sharded(x)
    require(x.sharded_dim < x.ndim - 1 and none_sharded(weight, bias))
    require(bias is None or bias.ndim < 2)
    return x.result(func(x.local, weight, bias))


@rule("matmul __matmul__ mm bmm")
def matmul(func: Operator, x: Tensor, other: Tensor) -> Tensor:
    require(isinstance(other, Tensor) and min(x.ndim, other.ndim) >= 2)
    labels = [*range(2 - x.ndim, 0), "m", "k"], [*range(2 - other.ndim, 0), "k", "n"]
    result = [*range(2 - max(x.ndim, other.ndim), 0), "m", "n"]
    return _contract(func, [x, other], labels, result)


@rule("addmm baddbmm")
def add_matmul(func: Operator, added: Tensor, x: Tensor, other: Tensor, **factors: Any) -> Tensor:
    x = sharded(x)
    require(x.sharded_dim < x.ndim - 1 and x.ndim == other.ndim)
    other = matched(other, 0, x) if x.sharded_dim < x.ndim - 2 else full(other)
    return x.result(func(broadcast(added, x), x.local, other, **factors))


@rule("einsum")
def einsum(func: Operator, equation: str, *operands: Any) -> Tensor:
    require(isinstance(equation, str) and "->" in equation)
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    *terms, last = equation.replace(" ", "").replace("->", ",").split(",")
    require(len(terms) == len(tensors))
    unnamed = [
        x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)
    ]
    labels = [_labels(term, count) for term, count in zip(terms, unnamed, strict=True)]
    require(all(len(set(each)) == x.ndim for each, x in zip(labels, tensors, strict=True)))
    return _contract(partial(func, equation), tensors, labels, _labels(last, max(unnamed)))


def _labels(term: str, unnamed: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


def _contract(
    compute: Callable[..., Tensor], tensors: Sequence[Tensor], labels: Sequence[Labels], out: Labels
) -> Tensor:
    """Follow the first sharded operand. Eager attention thus gathers its keys, then its values."""
    pairs = list(zip(tensors, labels, strict=True))
    require(not none_sharded(*tensors))
    lead, label = next((x, names[x.sharded_dim]) for x, names in pairs if isinstance(x, Sharded))

    def part(x: Tensor, names: Labels) -> Tensor:
        if label not in names:
            return full(x)
        dim = names.index(label)
        broadcasts = label in out and x.shape[dim] == 1 != lead.length
        return full(x) if broadcasts else matched(x, dim, lead)

    local = compute(*[part(x, names) for x, names in pairs])
    return lead.result(local, out.index(label)) if label in out else add_up(local, lead.group)
