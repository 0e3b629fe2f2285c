"""The first part of a delta net, which makes the inputs of its core.

The route's roles go by the number of heads, not by meaning:

- QUERY has an entry for each value head: the value, the logits of beta and of the decay, the gate.
- KEY has one for each key head: the delta net's key.
- VALUE has one for each key head too: the delta net's query.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models.common.hooks import is_plain
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.matmul import Matmul
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import KEY, QUERY, VALUE, Matmuls
from mindspeed_mm.parallel.exchanges.steps import TokenWise
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout
from mindspeed_mm.parallel.parameters.sharding import FixedUses


class DeltaProjections:
    """One call's use of a `GatedDeltaNet`'s linears. See `parallel.attention.parts.Projections`."""

    has_side = False

    def __init__(self, layer: Any, layout: TokenLayout) -> None:
        self.parallel, self.heads = layer.parallel, layer.local_heads.static()
        self.layouts = [layout]
        self._linears = (layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a, layer.in_proj_z)
        self._key_width = layer.key_head_dim
        self._value_widths = (layer.value_head_dim, 1, 1, layer.value_head_dim)

    def reduces(self) -> bool:
        return False

    def project(self, *gathered: Tensor) -> Sequence[Tensor]:
        qkv, *others = (linear(gathered[0]) for linear in self._linears)
        q, k, v = qkv.split_with_sizes(self._qkv_sizes(), -1)
        by_value_head = self._joined(self.heads, [v, *others])
        return by_value_head, self.prepare(KEY, self.heads, k), self.prepare(VALUE, self.heads, q)

    def goes_by_group(self) -> bool:
        return all(is_plain(x, ColumnParallelLinear) and x._is_token_wise for x in self._linears)

    def matmuls(self, groups: Sequence[Heads], in_flight: bool) -> Matmuls:
        uses = FixedUses(self._linears)
        pieces = uses.call(self._pieces, groups, in_flight) if self.goes_by_group() else None
        return Matmuls(partial(uses.call, self.project), pieces)

    def prepare(
        self, role: int, heads: Heads, x: Tensor, meanwhile: Callable[[], object] | None = None
    ) -> Tensor:
        if role == QUERY:
            return x.unflatten(2, (heads.query.size, sum(self._value_widths)))
        return x.unflatten(2, (heads.key_value.size, self._key_width))

    def _qkv_sizes(self) -> list[int]:
        keys = self.heads.key_value.size * self._key_width
        return [keys, keys, self.heads.query.size * self._value_widths[0]]

    def _joined(self, heads: Heads, results: Sequence[Tensor]) -> Tensor:
        pairs = zip(results, self._value_widths, strict=True)
        return torch.cat([x.unflatten(-1, (heads.query.size, width)) for x, width in pairs], -1)

    def _pieces(self, groups: Sequence[Heads], in_flight: bool) -> list[Sequence[TokenWise]]:
        def by_group(matmul: Matmul, sizes: list[int]) -> list[Matmul]:
            pieces = matmul.split_outputs(sizes)
            return [piece.with_late_weight_gradient() for piece in pieces] if in_flight else pieces

        def for_value_heads(heads: Heads, matmuls: Sequence[Matmul], x: Tensor) -> Tensor:
            return self._joined(heads, [matmul(x) for matmul in matmuls]).flatten(-2)

        qkv, *others = (linear._matmul() for linear in self._linears)
        q, k, v = qkv.split_outputs(self._qkv_sizes())
        of_values = [
            by_group(matmul, [heads.query.size * width for heads in groups])
            for matmul, width in zip((v, *others), self._value_widths, strict=True)
        ]
        joined = [
            partial(for_value_heads, heads, matmuls)
            for heads, *matmuls in zip(groups, *of_values, strict=True)
        ]
        keys = [heads.key_value.size * self._key_width for heads in groups]
        return [joined, by_group(k, keys), by_group(q, keys)]
