"""Cross-attention to a second source, under a softmax of its own. Internal."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import Core
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.partition import Span

from ._call_layouts import check_call
from ._inputs import Call, Rotary, swapped
from ._parallel import ParallelAttention
from ._parts import build_core, run_route
from .argument_types import CumulativeLengths, KeyValueCache, Mask
from .call import attention_checks, uncompiled_under_block_masks


class _TwoSoftmaxes(Core):
    """The sum of two cores that send nothing. The second has its own keys and values."""

    def __init__(self, first: Core, second: Core, k: Tensor, v: Tensor) -> None:
        self._first, self._second = first, second
        self.groups, self.recomputes = first.groups, first.recomputes
        sizes = [heads.query.size for heads in self.groups]
        by_group = zip(k.split(sizes, 2), v.split(sizes, 2), strict=True) if sizes[1:] else [(k, v)]
        self._added = {heads.query: pair for heads, pair in zip(self.groups, by_group, strict=True)}

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = self._first.attend(heads, q, k, v)
        return out + self._second.attend(heads, q, *self._added[heads.query])

    def can_attend_rows(self, rows: Sequence[Span]) -> bool:
        return self._first.can_attend_rows(rows) and self._second.can_attend_rows(rows)

    def attend_rows(self, rows: Sequence[Span], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (added,) = self._added.values()
        return self._first.attend_rows(rows, q, k, v) + self._second.attend_rows(rows, q, *added)


class AddedKeyAttention(ParallelAttention):
    """One query reads two replicated sources, and the results are added before `proj_out`."""

    def __init__(self, *sizes: Any, added_key_dim: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        features = list(self.head_partition.scaled(self.head_dim).spans)
        self.added_k = self._projection(added_key_dim, self.proj_k.bias is not None, features)
        self.added_v = self._projection(added_key_dim, self.proj_v.bias is not None, features)
        if self.use_qk_norm:
            self.added_k_norm = copy.deepcopy(self.k_norm)

    @uncompiled_under_block_masks
    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        mask: Mask | None = None,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
        added_key: Tensor | None = None,
    ) -> Tensor:
        """Attend to `key` under `mask` and, if there is one, to all of `added_key`."""
        if cache is not None:
            raise ValueError("Attention with an added key takes no cache.")
        inputs = (query, key, input_layout, rotary_pos_emb, partition, key_partition)
        call = check_call(self, *inputs, mask, cu_seqlens, replicated={"added_key": added_key})
        core = build_core(self, call.x, call.queries, call.keys, mask, cu_seqlens)
        if added_key is not None:
            core = self._with_added_key(core, call, swapped(added_key, input_layout))
        return run_route(self, call, core)

    def _with_added_key(self, core: Core, call: Call, source: Tensor) -> Core:
        heads = (self.num_attention_heads_per_partition, self.head_dim)
        k, v = (linear(source).unflatten(2, heads) for linear in (self.added_k, self.added_v))
        k = self.added_k_norm(k).to(v.dtype) if self.use_qk_norm else k
        added = build_core(
            self, call.x, call.queries, call.keys.axes.balanced(source.shape[0]), None
        )
        return _TwoSoftmaxes(core, added, k, v)
