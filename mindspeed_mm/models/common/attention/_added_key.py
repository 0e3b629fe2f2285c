"""Cross-attention to a second source that has its own projections and its own softmax."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from mindspeed_mm.parallel import Partition

from ._inputs import swapped
from ._parallel import ParallelAttention


class AddedKeyAttention(ParallelAttention):
    """One query reads two whole sources, and the results are added before `proj_out`."""

    def __init__(self, *sizes: Any, added_key_dim: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        features = list(self.head_partition.scaled(self.head_dim).spans)
        self.added_k = self._projection(added_key_dim, self.proj_k.bias is not None, features)
        self.added_v = self._projection(added_key_dim, self.proj_v.bias is not None, features)
        if self.use_qk_norm:
            self.added_k_norm = copy.deepcopy(self.k_norm)

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        mask: Tensor | None,
        input_layout: str,
        *,
        added_key: Tensor,
        partition: Partition,
    ) -> Tensor:
        """Attend to `key` under `mask`, and to all of `added_key`."""
        q, k, v = self.function_before_core_attention(query, key, input_layout, partition=partition)
        out = self.core_attention_flash(q, k, v, mask, partition=partition)
        added_key = swapped(added_key, input_layout)
        k, v = (
            projection(added_key).unflatten(2, q.shape[2:])
            for projection in (self.added_k, self.added_v)
        )
        k = self.added_k_norm(k).to(v.dtype) if self.use_qk_norm else k
        out = out + self.core_attention_flash(q, k, v, partition=partition)
        return self.function_after_core_attention(out, input_layout, partition=partition)
