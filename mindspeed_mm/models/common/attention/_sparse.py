"""Skip-sparse attention, in which n groups of tokens attend separately."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends.block_sparse.variants import reordered
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.attention.core import QKV, SoftmaxCore
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout

from ._call_layouts import check_call
from ._inputs import Rotary
from ._masks import Scores, build_mask, check_block_mask, describe_mask, four_dimensional
from ._overrides import STAGES
from ._parallel import ParallelAttention
from ._parts import build_core, in_head_groups, run_route
from ._sparse_core import Pattern, SparseCore
from .argument_types import AttnType, CumulativeLengths, Mask, Rope
from .call import attention_checks, uncompiled_under_block_masks

_UNSTATED_GRID = (8, 16, 16)


def _given(**partitions: Partition | None) -> dict[str, Any]:
    """A patch of the base class's stage may not know of partitions."""
    return {name: value for name, value in partitions.items() if value is not None}


class MultiHeadSparseAttentionSBH(ParallelAttention):
    """The skip-sparse attention of Open-Sora-Plan.

    The tokens form `n` groups and attend only within their group, for `1/n` of the cost. Any length
    will do, since the layer pads it and hides the padding. Cross-attention is dense, since every
    group reads all keys. The sharding and the state dict are those of `ParallelAttention`.

    Args:
        query_dim: the width of the input and of the output.
        key_dim: the width of `key`. None means `query_dim`.
        num_attention_heads: the number of query heads, `h`.
        hidden_size: the number of heads times the head size, `h e`.
        proj_q_bias: whether `proj_q` has a bias. It also decides for `proj_qkv`.
        proj_k_bias: whether `proj_k` has a bias. It also decides for `proj_kv`.
        proj_v_bias: whether `proj_v` has a bias.
        proj_out_bias: whether `proj_out` has a bias.
        dropout: the dropout rate on the output, and the default of `attention_dropout`.
        use_qk_norm: whether the queries and keys are normalised before RoPE.
        norm_type: "layernorm" or "rmsnorm". The QK norm requires it.
        norm_elementwise_affine: whether the QK norms have parameters.
        norm_eps: the epsilon of the QK norms.
        is_qkv_concat: whether self-attention has one fused `proj_qkv`. It then takes no `key`.
        attention_type: whether this is self-attention or cross-attention. See `AttnType`.
        is_kv_concat: whether cross-attention has one fused `proj_kv`.
        fa_layout: the inner layout of the NPU kernel. It changes no result.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        sparse1d: whether to attend in groups at all.
        sparse_n: the number of groups, `n`.
        sparse_group: whether token `i` is in group `(i // n) % n`, rather than `i % n`.
        **options: the keyword-only arguments of `ParallelAttention`, such as `parallel`. Sparse
            self-attention refuses `sliding_window` and `whole_key`.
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
        self._check_pattern()

    @property
    def _pattern(self) -> Pattern:
        groups = self.sparse_n if self.sparse1d and self.sparse_n else 1
        return Pattern(groups, groups if self.sparse_group else 1)

    @property
    def _is_sparse(self) -> bool:
        return self._pattern.groups > 1 and self.attention_type is AttnType.self_attn

    def _check_pattern(self) -> None:
        """Each call checks again, since the attributes may be assigned."""
        if self.sparse1d and (self.sparse_n is None or self.sparse_n < 1):
            raise ValueError(f"sparse1d=True needs sparse_n of 1 or more, got {self.sparse_n}.")
        if self._is_sparse and (
            self.sliding_window or self.whole_key or not self.split_kv_in_forward
        ):
            raise ValueError(
                "Sparse self-attention takes no sliding_window, whole_key or "
                "split_kv_in_forward=False. For cross-attention, pass "
                "attention_type=AttnType.cross_attn."
            )

    @uncompiled_under_block_masks
    @raises_on_all_ranks(attention_checks)
    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor | None = None,
        mask: Mask | None = None,
        frames: int = 8,
        height: int = 16,
        width: int = 16,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Attend within the groups. All ranks of the replica must call it.

        The groups do not depend on `frames`, `height` and `width`, so those may be left out. If
        they are given, they must multiply to the length of the full sequence or of a CP chunk.

        Args:
            query: `[s/(cp tp), b, query_dim]`, this rank's tokens.
            key: the source of the keys and values, as for `ParallelAttention`. None means `query`.
            mask: as for `ParallelAttention`, over the full sequence in its natural order. A tensor
                with a batch of `n b` is taken as regrouped: its groups are outermost, and the
                sequence is padded to a multiple of `n * n`.
            frames: the number of frames of the video's grid of tokens.
            height: the number of rows of that grid.
            width: the number of columns of that grid.
            input_layout: "sbh", or "bsh" if `query`, `key` and the result have the batch first.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            key_partition: the same for `key`.

        Returns:
            `[s/(cp tp), b, query_dim]`, sharded like `query`.
        """
        self._check_pattern()
        if "function_core_attention" in self.__dict__ or (
            type(self).function_core_attention
            is not MultiHeadSparseAttentionSBH.function_core_attention
        ):
            raise ValueError(
                "forward never calls function_core_attention, which is overridden. Override "
                "core_attention_flash instead."
            )
        grid = (frames, height, width)
        call = check_call(
            self,
            *(query, key, input_layout, rotary_pos_emb, partition, key_partition, mask),
            replicated={"sparse pattern": (self.sparse1d, self.sparse_n, self.sparse_group)},
            grid=grid if self.sparse1d and grid != _UNSTATED_GRID else None,
        )
        return run_route(self, call, build_core(self, call.x, call.queries, call.keys, mask))

    def function_before_core_attention(
        self,
        query: Tensor,
        key: Tensor | None = None,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> QKV:
        """Run the first stage of `ParallelAttention`. The second stage forms the groups.

        `frames`, `height` and `width` are accepted for ported code. They change no result.
        """
        given = _given(partition=partition, key_partition=key_partition)
        inputs = (query, key, input_layout, rotary_pos_emb)
        return super().function_before_core_attention(*inputs, **given)

    def function_core_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None = None
    ) -> Tensor:
        """Call `core_attention_flash`, the second stage. To replace the stage, override that."""
        return self.core_attention_flash(query, key, value, mask)

    def function_after_core_attention(
        self,
        core_attn_out: Tensor,
        output_layout: str = "sbh",
        *,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        dtype: torch.dtype | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Run the last stage of `ParallelAttention`, after a cast to `dtype` if that is given.

        `frames`, `height` and `width` are accepted for ported code. They change no result.
        """
        out = core_attn_out if dtype is None else core_attn_out.to(dtype)
        given = _given(partition=partition)
        return super().function_after_core_attention(out, output_layout, **given)

    def _replaces(self, stage: str) -> bool:
        """The stages above only take more keywords, so the route need not call them."""
        return (
            stage in self.__dict__
            or getattr(type(self), stage) is not _OWN_STAGES[stage]
            or getattr(ParallelAttention, stage) is not STAGES[stage]
        )

    def _softmax_core(
        self,
        like: Tensor,
        queries: TokenLayout,
        keys: TokenLayout,
        mask: Mask | None,
        cu_seqlens: CumulativeLengths | None,
    ) -> SoftmaxCore:
        batch, length = like.shape[1], queries.length
        if not self._is_sparse:
            if self._is_regrouped(mask, batch):
                mask = self._natural_rows(mask, batch, length, keys.length)
            return super()._softmax_core(like, queries, keys, mask, cu_seqlens)
        if cu_seqlens is not None:
            raise ValueError("Sparse self-attention takes no cu_seqlens. Pass a mask instead.")
        if length != keys.length:
            raise ValueError(
                f"Sparse self-attention got {length} queries and {keys.length} keys. For "
                "cross-attention, build the layer with attention_type=AttnType.cross_attn."
            )
        groups = self._pattern.groups
        size = self._pattern.padded(length) // groups
        hidden = build_mask(
            self._group_mask(mask, batch, length, like.device),
            Scores(groups * batch, self.num_attention_heads, size, size),
            like,
            causal=self.causal,
        )
        build = partial(SparseCore, self._pattern)
        return in_head_groups(self, build, like, queries.over_cp, keys.over_cp, hidden)

    def _is_regrouped(self, mask: Mask | None, batch: int) -> TypeGuard[Tensor]:
        describe_mask(mask)  # refuses what is no mask
        groups = self._pattern.groups
        return isinstance(mask, Tensor) and groups > 1 and mask.shape[:1] == (groups * batch,)

    def _checked(self, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
        return four_dimensional(mask, Scores(batch, self.num_attention_heads, queries, keys))

    def _natural_rows(self, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
        """Undo the regrouping of a cross-attention mask, which concerns only its queries."""
        pattern = self._pattern
        rows = pattern.padded(queries) // pattern.groups
        mask = self._checked(mask, pattern.groups * batch, rows, keys).expand(-1, -1, rows, -1)
        return pattern.restore(mask.movedim(2, 0))[:queries].movedim(0, 2)

    def _group_mask(
        self, mask: Mask | None, batch: int, length: int, device: torch.device, shared: int = 0
    ) -> Mask | None:
        """Return the mask of the regrouped batch. It hides the padding, whatever `mask` says.

        Args:
            shared: the number of tokens after the sequence that belong to every group.
        """
        members = self._pattern.members(length, "cpu" if isinstance(mask, BlockMask) else device)
        groups, size, total = len(members), members.shape[1] + shared, length + shared
        padding, columns = members >= length, members.clamp(max=length - 1)
        if shared:
            after = torch.arange(length, total, device=members.device).expand(groups, -1)
            padding, columns = F.pad(padding, (0, shared)), torch.cat([columns, after], 1)
        if isinstance(mask, BlockMask):
            check_block_mask(mask, Scores(batch, self.num_attention_heads, total, total))
            return reordered(mask, columns.masked_fill(padding, -1), batch)
        if self._is_regrouped(mask, batch):
            mask = self._checked(mask, groups * batch, size, size)
        elif mask is not None:
            full = self._checked(mask, batch, total, total).expand(batch, -1, -1, -1)
            rows = columns if full.shape[2] > 1 else columns.new_zeros(groups, 1)
            mask = full[:, :, rows[:, :, None], columns[:, None]].movedim(2, 0).flatten(0, 1)
        if members.numel() == length:
            return mask
        padding = padding.repeat_interleave(batch, 0)[:, None, None]
        if mask is None:
            return padding
        return mask | padding if mask.dtype == torch.bool else mask.masked_fill(padding, -torch.inf)


_OWN_STAGES = {name: getattr(MultiHeadSparseAttentionSBH, name) for name in STAGES}
