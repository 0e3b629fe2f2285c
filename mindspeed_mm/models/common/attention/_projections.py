"""The first part of an attention layer, which makes the inputs of the core.

It applies the input projections, the QK norm and RoPE.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.reads import note_read
from mindspeed_mm.models.common.hooks import is_plain
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.matmul import Matmul
from mindspeed_mm.models.common.normalize import LayerNorm, RMSNorm
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import KEY, QUERY, SIDE, VALUE, Input, Matmuls
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.parameters.sharding import FixedUses
from mindspeed_mm.parallel.partition import Span

from ._inputs import Call, rotary_pair, swapped
from ._qk_norm import RMSNormAcrossHeads
from .argument_types import SideBranch


def projection_by_heads(
    width: int, bias: bool, parts: Sequence[list[Span]], parallel: ParallelContext
) -> ColumnParallelLinear:
    """Build an input projection. It gathers no tokens, since the route does that once for all."""
    features = sum(max(span.stop for span in part) for part in parts)
    return ColumnParallelLinear(
        width, features, bias, parts=parts, parallel=parallel, sequence_parallel=False
    )


class InputProjections:
    """One call's use of the modules of a `ParallelAttention`.

    It implements `parallel.attention.parts.Projections`.

    Args:
        overridden: whether the layer has a `get_query_key_value_tensors` of its own.
    """

    def __init__(
        self, layer: Any, call: Call, overridden: bool, side: SideBranch | None = None
    ) -> None:
        self._layer, self._overridden, self._side = layer, overridden, side
        self._layout, self._rotary = call.layout, call.rotary
        self.parallel, self.heads = layer.parallel, layer.local_heads.static()
        self.layouts = [call.queries] if call.key is None else [call.queries, call.keys]
        self._norms = (layer.q_norm, layer.k_norm) if layer.use_qk_norm else ()
        self._tables = rotary_pair(call.rotary)
        self.has_side = side is not None

    def reading(self, call: Call) -> Input:
        """Return this part with the tokens that it reads, as the route takes it."""
        tokens = (call.query, call.key)[: len(self.layouts)]
        return Input(self, [swapped(x, call.layout) for x in tokens if x is not None])

    def reduces(self) -> bool:
        across = (m for norm in self._norms for m in norm.modules())
        return self.parallel.tp_size > 1 and any(isinstance(m, RMSNormAcrossHeads) for m in across)

    def project(self, *gathered: Tensor) -> Sequence[Tensor]:
        if self._rotates_together():
            q, k, v = self._project_and_rotate(gathered[0])
        else:
            q, k, v = self._layer.get_query_key_value_tensors(gathered[0], gathered[-1])
            # The keys come first, as they do in pieces: their norms may have collectives.
            k, q = self.prepare(KEY, self.heads, k), self.prepare(QUERY, self.heads, q)
            q, k, v = q.to(v.dtype), k.to(v.dtype), self.prepare(VALUE, self.heads, v)
        return (q, k, v, *self._project_side(gathered))

    def goes_by_group(self) -> bool:
        return self._linears_are_plain() and self._prepares_groups()

    def matmuls(self, groups: Sequence[Heads], in_flight: bool) -> Matmuls:
        uses = FixedUses(self._linears())
        pieces = uses.call(self._pieces, groups) if self._linears_are_plain() else None
        if pieces is not None and in_flight:
            pieces = [[matmul.with_late_weight_gradient() for matmul in role] for role in pieces]
        return Matmuls(partial(uses.call, self.project), pieces)

    def prepare(
        self, role: int, heads: Heads, x: Tensor, meanwhile: Callable[[], object] | None = None
    ) -> Tensor:
        layer = self._layer
        if role == SIDE:
            assert self._side is not None
            return swapped(self._side.activation(swapped(x, self._layout)), self._layout)
        count = heads.query.size if role == QUERY else heads.key_value.size
        y = x.flatten(2).unflatten(2, (count, self._width(role)))
        if role == VALUE:
            return y
        y, *gate = y.split(layer.head_dim, 3) if y.shape[3] > layer.head_dim else (y,)
        if self._norms:
            norm = self._norms[role]
            overlaps = meanwhile is not None and type(norm) is RMSNormAcrossHeads
            y = norm(y, meanwhile=meanwhile) if overlaps else norm(y)
        if self._tables[role] is not None:
            note_read(self._tables[role])  # a user's own rope does not
        # Norms and tables may be wider under autocast.
        features = [part.to(x.dtype) for part in self._rotated(y, self._tables[role])]
        return concatenated([*features, *gate], 3)

    def _width(self, role: int) -> int:
        """Return how many features the projection gives each head."""
        return self._layer.head_dim * (2 if role == QUERY and self._layer._has_gate else 1)

    def _rotated(self, y: Tensor, table: Tensor | None) -> list[Tensor]:
        """Return the rotated features of each head, and then the others if there are any."""
        if table is None:
            return [y]
        width, rope = self._layer._rotary_dim or y.shape[3], self._layer.rope
        y, *others = y.split([width, rest], 3) if (rest := y.shape[3] - width) else (y,)
        return [rope.apply_rotary_pos_emb(y, table), *others]

    def _project_side(self, gathered: Sequence[Tensor]) -> list[Tensor]:
        if self._side is None:
            return []
        (linear, activation), layout = self._side, self._layout
        return [swapped(activation(linear(swapped(gathered[0], layout))), layout)]

    def _rotates_together(self) -> bool:
        """Whether queries and keys can be rotated in one call, which speeds up decoding."""
        layer = self._layer
        return (
            layer.is_qkv_concat
            and not (layer.use_qk_norm or self._overridden or torch.is_grad_enabled())
            and not (layer._has_gate or layer._rotary_dim)
            and isinstance(self._rotary, Tensor)
            and getattr(layer.rope, "same_for_all_heads", False)
        )

    def _project_and_rotate(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layer, queries, keys = self._layer, self.heads.query.size, self.heads.key_value.size
        qkv = layer.proj_qkv(x).unflatten(2, (queries + 2 * keys, layer.head_dim))
        qk, v = qkv.split_with_sizes((queries + keys, keys), 2)
        qk = layer.rope.apply_rotary_pos_emb(qk, self._rotary)
        q, k = (qk if qk.dtype == v.dtype else qk.to(v.dtype)).split_with_sizes((queries, keys), 2)
        return q, k, v

    def _linears(self) -> list[Any]:
        layer, side = self._layer, [] if self._side is None else [self._side.linear]
        fused = ("proj_qkv",) if layer.is_qkv_concat else ("proj_q", "proj_kv")
        names = (
            fused if layer.is_qkv_concat or layer.is_kv_concat else ("proj_q", "proj_k", "proj_v")
        )
        # An override may have replaced them by modules of its own.
        return [getattr(layer, name) for name in names if name in layer._modules] + side

    def _linears_are_plain(self) -> bool:
        return not self._overridden and all(
            is_plain(linear, ColumnParallelLinear) and linear._is_token_wise
            for linear in self._linears()
        )

    def _prepares_groups(self) -> bool:
        rotates = any(table is not None for table in self._tables)
        return all(is_plain(norm, LayerNorm, RMSNorm) for norm in self._norms) and (
            not rotates or bool(getattr(self._layer.rope, "same_for_all_heads", False))
        )

    def _pieces(self, groups: Sequence[Heads]) -> list[list[Matmul]]:
        q, k, v, *side = (
            matmul
            for linear in self._linears()
            for matmul in linear._matmul().split_outputs([s.size for s in linear.shard.local_spans])
        )
        queries = [heads.query.size * self._width(QUERY) for heads in groups]
        keys = [heads.key_value.size * self._layer.head_dim for heads in groups]
        if self._prepares_groups():
            by_role = [q.split_outputs(queries), k.split_outputs(keys)]
        else:
            by_role = [[q], [k]]
        return [*by_role, v.split_outputs(keys), *([matmul] for matmul in side)]


class OverriddenProjections(InputProjections):
    """A `function_before_core_attention` of the user's, which gathers its tokens itself."""

    def __init__(self, layer: Any, call: Call, side: SideBranch | None) -> None:
        super().__init__(layer, call, True, side)
        self._call = call
        if side is None:
            self.layouts = []

    def project(self, *gathered: Tensor) -> Sequence[Tensor]:
        call, stage = self._call, self._layer.function_before_core_attention
        qkv = stage(call.query, call.key, call.layout, call.rotary)
        if self._layer._has_gate and qkv[0].shape[-1] != self._width(QUERY):
            raise ValueError(
                f"function_before_core_attention gave queries of {list(qkv[0].shape)}. With "
                f"output_gate, each must be followed by its gate, {self._width(QUERY)} in all."
            )
        return (*qkv, *self._project_side(gathered))
