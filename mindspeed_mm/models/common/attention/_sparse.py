"""Skip-sparse attention: n groups of tokens that attend apart, for 1/n of the cost.

The pattern repeats every n * n tokens. So once the borders between the CP chunks are multiples of
that, each rank can move its groups into the batch alone, and what is left is dense attention.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.collectives import repartition
from mindspeed_mm.parallel.tokens import TokenAxes
from mindspeed_mm.parallel.topology import ALONE

from ._call import Stream, common_facts, inspect_heads, locate
from ._inputs import Rotary
from ._masks import Scores, build_mask, describe_mask
from ._opened import overrides
from ._parallel import AttnType, ParallelAttention, Rope

_UNSTATED_GRID = (8, 16, 16)


@dataclass(frozen=True)
class _Pattern:
    """Token i belongs to group (i // run) % groups."""

    groups: int
    run: int

    def padded(self, length: int) -> int:
        return length + -length % self.groups**2

    def regroup(self, x: Tensor) -> Tensor:
        """Map [s, b, ...] to [s / groups, (groups b), ...]."""
        x = x.unflatten(0, (x.shape[0] // (self.groups * self.run), self.groups, self.run))
        return x.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def restore(self, x: Tensor) -> Tensor:
        x = x.unflatten(1, (self.groups, -1)).unflatten(0, (x.shape[0] // self.run, self.run))
        return x.transpose(1, 2).flatten(0, 2)

    def members(self, length: int, device: torch.device) -> Tensor:
        """Return [groups, tokens]: the positions in each group, those of the padding too."""
        return self.regroup(torch.arange(self.padded(length), device=device)[:, None]).T


class MultiHeadSparseAttentionSBH(ParallelAttention):
    """The skip-sparse attention of Open-Sora-Plan. Other arguments are `ParallelAttention`'s.

    Cross-attention is dense, since every group reads all keys.

    Args:
        sparse1d: whether to attend in groups at all.
        sparse_n: the number of groups, n.
        sparse_group: whether token i is in group (i // n) % n, rather than i % n.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int | None,
        num_attention_heads: int,
        hidden_size: int,
        proj_q_bias: bool = False,
        proj_k_bias: bool = False,
        proj_v_bias: bool = False,
        proj_out_bias: bool = True,
        dropout: float = 0.0,
        use_qk_norm: bool = False,
        norm_type: str | None = None,
        norm_elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        is_qkv_concat: bool = False,
        attention_type: AttnType = AttnType.self_attn,
        is_kv_concat: bool = False,
        fa_layout: str = "sbh",
        rope: Rope | None = None,
        sparse1d: bool = False,
        sparse_n: int | None = None,
        sparse_group: bool | None = None,
        **options: Any,
    ) -> None:
        shared: list[Any] = [query_dim, key_dim, num_attention_heads, hidden_size]
        shared += [proj_q_bias, proj_k_bias, proj_v_bias, proj_out_bias, dropout]
        shared += [use_qk_norm, norm_type, norm_elementwise_affine, norm_eps]
        shared += [is_qkv_concat, attention_type, is_kv_concat, fa_layout, rope]
        super().__init__(*shared, **options)
        self.sparse1d, self.sparse_n, self.sparse_group = sparse1d, sparse_n, sparse_group
        if sparse1d and (sparse_n is None or sparse_n < 1):
            raise ValueError(f"sparse1d=True needs sparse_n of 1 or more, got {sparse_n}.")
        groups = sparse_n if sparse1d and sparse_n else 1
        self._pattern = _Pattern(groups, groups if sparse_group else 1)
        self._in_groups = groups > 1 and self.attention_type is AttnType.self_attn
        if self._in_groups and (
            self.sliding_window or self.whole_key or not self.split_kv_in_forward
        ):
            raise ValueError(
                "Sparse self-attention takes no sliding_window, whole_key or "
                "split_kv_in_forward=False. For cross-attention, pass "
                "attention_type=AttnType.cross_attn."
            )

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        frames: int = 8,
        height: int = 16,
        width: int = 16,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Attend, as `ParallelAttention.forward` does.

        Args:
            mask: over the whole sequence in natural order. With a batch of `sparse_n` times the
                tokens', it is taken as regrouped: groups outermost, padded to a multiple of n * n.
            frames, height, width: the video, whole or one CP chunk of it. The groups do not
                depend on them, so they may be left out; if given, they are checked.
        """
        inputs = (query, key, input_layout, rotary_pos_emb)
        queries, keys = self._locate(*inputs, partition, key_partition, mask)
        lengths = (queries.length, *queries.over_cp.sizes)
        stated = self.sparse1d and (frames, height, width) != _UNSTATED_GRID
        if stated and frames * height * width not in lengths:
            raise ValueError(
                f"frames={frames} x height={height} x width={width} is neither the sequence's "
                f"{queries.length} tokens nor one of its chunks, {queries.over_cp.sizes}."
            )
        q, k, v = self._first_stage(inputs, queries, keys)
        cuts = self._unless_overridden(
            "core_attention_flash", partition=queries.partition, key_partition=keys.partition
        )
        out = self.core_attention_flash(q, k, v, mask, **cuts)
        cut = self._unless_overridden("function_after_core_attention", partition=queries.partition)
        return self.function_after_core_attention(out, input_layout, **cut)

    def _unless_overridden(self, stage: str, **partitions: Partition) -> dict[str, Partition]:
        """An override may not know of partitions; the stage that it calls then finds them again."""
        return {} if overrides(self, MultiHeadSparseAttentionSBH, stage) else partitions

    def core_attention_flash(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        *,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Attend in groups, from three of [s/cp, b, h/tp, e] to [s/cp, b, h/tp e]."""
        batch = query.shape[1]
        query_axes, key_axes = (TokenAxes(a.cp, ALONE) for a in (self.token_axes, self._key_axes))
        queries, keys = (
            layout.partition
            for layout in locate(
                self.parallel,
                [Stream("query", query_axes, partition), Stream("key", key_axes, key_partition)],
                lambda: inspect_heads(query, key, value),
                lambda: common_facts(query, batch, mask, None, self._draws),
            )
        )
        if self._in_groups:
            return self._attend_in_groups(query, key, value, mask, queries, keys)
        if self._is_regrouped(mask, batch):
            mask = self._natural_rows(mask, batch, queries.total, keys.total)
        return super().core_attention_flash(
            query, key, value, mask, partition=queries, key_partition=keys
        )

    def _attend_in_groups(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cut: Partition, keys: Partition
    ) -> Tensor:
        if cut.total != keys.total:
            raise ValueError(
                f"Sparse self-attention got {cut.total} queries and {keys.total} keys. For "
                "cross-attention, build the layer with attention_type=AttnType.cross_attn."
            )
        pattern, group, length = self._pattern, self.parallel.groups.cp, cut.total
        mask = self._group_mask(mask, q.shape[1], length, q.device)
        period, padding = pattern.groups**2, pattern.padded(length) - length
        periods = Partition.balanced((length + padding) // period, group.size)
        aligned, chunks = periods.scaled(period), periods.scaled(pattern.groups)

        def padded(partition: Partition) -> Partition:
            return Partition((*partition.sizes[:-1], partition.sizes[-1] + padding))

        def regrouped(x: Tensor, partition: Partition) -> Tensor:
            if padding:
                rows = padding if group.rank == group.size - 1 else 0
                x = torch.cat([x, x.new_zeros(rows, *x.shape[1:])])
            return pattern.regroup(repartition(x, 0, group, padded(partition), aligned))

        q, k, v = regrouped(q, cut), regrouped(k, keys), regrouped(v, keys)
        out = super().core_attention_flash(q, k, v, mask, partition=chunks, key_partition=chunks)
        out = repartition(pattern.restore(out), 0, group, aligned, padded(cut))
        return out[: cut.sizes[group.rank]]

    def _is_regrouped(self, mask: Tensor | None, batch: int) -> bool:
        describe_mask(mask)  # refuses what is no mask
        groups = self._pattern.groups
        return mask is not None and groups > 1 and mask.shape[:1] == (groups * batch,)

    def _checked(self, mask: Tensor | None, batch: int, queries: int, keys: int) -> Tensor:
        tensor = build_mask(mask, Scores(batch, self.num_attention_heads, queries, keys)).tensor
        assert tensor is not None
        return tensor

    def _natural_rows(self, mask: Tensor | None, batch: int, queries: int, keys: int) -> Tensor:
        """Undo the regrouping of a cross-attention mask, which concerns only its queries."""
        pattern = self._pattern
        rows = pattern.padded(queries) // pattern.groups
        mask = self._checked(mask, pattern.groups * batch, rows, keys).expand(-1, -1, rows, -1)
        return pattern.restore(mask.movedim(2, 0))[:queries].movedim(0, 2)

    def _group_mask(
        self, mask: Tensor | None, batch: int, length: int, device: torch.device
    ) -> Tensor | None:
        """Return the mask of the regrouped batch. It hides the padding, whatever `mask` says."""
        members = self._pattern.members(length, device)
        groups, size = members.shape
        if self._is_regrouped(mask, batch):
            mask = self._checked(mask, groups * batch, size, size)
        elif mask is not None:
            whole = self._checked(mask, batch, length, length).expand(batch, -1, -1, -1)
            columns = members.clamp(max=length - 1)
            rows = columns if whole.shape[2] > 1 else columns.new_zeros(groups, 1)
            mask = whole[:, :, rows[:, :, None], columns[:, None]].movedim(2, 0).flatten(0, 1)
        if groups * size == length:
            return mask
        padding = (members >= length).repeat_interleave(batch, 0)[:, None, None]
        if mask is None:
            return padding
        return mask | padding if mask.dtype == torch.bool else mask.masked_fill(padding, -torch.inf)
