"""`ParallelAttention`: projections cut over TP ranks, around attention cut over CP ranks.

Shapes: s tokens, b batch, d width, h heads, e head size; `s/cp` is one rank's share.
"""

from __future__ import annotations

from functools import partial

from torch import Tensor

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import QKV, SoftmaxCore
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import Core
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout
from mindspeed_mm.parallel.partition import Span

from ._call_layouts import check_call, check_core_call, recall_partition
from ._inputs import Rotary, check_layout, swapped
from ._masks import Scores, build_mask
from ._output import project_out
from ._overrides import (
    Overridable,
    stage_method,
)
from ._parts import build_core, in_head_groups, run_route
from ._projections import InputProjections
from ._qk_norm import build_qk_norm
from .argument_types import AttnType, CumulativeLengths, KeyValueCache, Rope, as_attention_type
from .call import (
    attention_checks,
    check_kernel_options,
)


class ParallelAttention(Overridable):
    """Multi-head attention that gives one device's numbers in any layout.

    Any length and any head count will do; a rank may be left without tokens or heads.

    Args:
        query_dim: the width of the input and of the output.
        key_dim: the width of `key`; `query_dim` if None.
        hidden_size: heads times head size.
        dropout: the rate on the output and, unless `attention_dropout` is given, on the scores.
        norm_type: "layernorm" or "rmsnorm", for the QK norm.
        is_qkv_concat: whether self-attention has one `proj_qkv`. Its bias is `proj_q_bias`.
        is_kv_concat: whether cross-attention has one `proj_kv`. Its bias is `proj_k_bias`.
        fa_layout: the NPU kernel's inner layout. It changes no result.
        rope: an object with `apply_rotary_pos_emb(tokens, freqs)`.
        split_kv_in_forward: False if `key` is whole over CP; it is still cut over TP under SP.
        num_key_value_heads: fewer than the query heads for grouped or multi-query attention.
        causal: whether a query sees no later key. Unequal lengths align at their ends.
        sliding_window: a query sees only keys that are fewer than this many positions away.
        whole_key: whether `key` is whole on every rank.
        qk_norm_across_heads: whether the RMS norm spans all heads, not each head alone.
        softmax_scale: what the scores are multiplied by; 1/sqrt(head size) if None.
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
        proj_out_bias: bool = False,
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
        split_kv_in_forward: bool = True,
        *,
        num_key_value_heads: int | None = None,
        causal: bool = False,
        sliding_window: int | None = None,
        whole_key: bool = False,
        attention_dropout: float | None = None,
        qk_norm_across_heads: bool = False,
        softmax_scale: float | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__(parallel, sequence_parallel)
        self.query_dim, self.key_dim = query_dim, query_dim if key_dim is None else key_dim
        self.hidden_size, self.attention_type = hidden_size, as_attention_type(attention_type)
        self.causal, self.sliding_window, self.rope = causal, sliding_window, rope
        self.whole_key, self.split_kv_in_forward = whole_key, split_kv_in_forward
        self.fa_layout, self.softmax_scale = fa_layout, softmax_scale
        self.attention_dropout = dropout if attention_dropout is None else attention_dropout
        check_kernel_options(self.attention_dropout, fa_layout, sliding_window)
        self._last_partition: Partition | None = None

        by_rank = self._distribute_heads(num_attention_heads, num_key_value_heads)
        q = [heads.query.scaled(self.head_dim) for heads in by_rank]
        kv = [heads.key_value.scaled(self.head_dim) for heads in by_rank]
        # Models pass both flags to all their layers, and each applies to one kind of attention.
        self.is_qkv_concat = is_qkv_concat and self.attention_type is AttnType.self_attn
        self.is_kv_concat = is_kv_concat and self.attention_type is AttnType.cross_attn
        if self.is_qkv_concat:
            self.proj_qkv = self._projection(query_dim, proj_q_bias, q, kv, kv)
        else:
            self.proj_q = self._projection(query_dim, proj_q_bias, q)
        if self.is_kv_concat:
            self.proj_kv = self._projection(self.key_dim, proj_k_bias, kv, kv)
        elif not self.is_qkv_concat:
            self.proj_k = self._projection(self.key_dim, proj_k_bias, kv)
            self.proj_v = self._projection(self.key_dim, proj_v_bias, kv)

        self.use_qk_norm = use_qk_norm
        if use_qk_norm:
            norm = (norm_type, qk_norm_across_heads, norm_eps, norm_elementwise_affine)
            self.q_norm = build_qk_norm(q, self.head_dim, *norm, self.parallel)
            self.k_norm = build_qk_norm(kv, self.head_dim, *norm, self.parallel)
        self._build_output(q, proj_out_bias, dropout)
        self._added_modules = ()

    def _build_output(self, features: list[Span], bias: bool, dropout: float) -> None:
        self.proj_out = RowParallelLinear(
            self.hidden_size, self.query_dim, bias, parts=[features], **self.layer_options
        )
        self.dropout = Dropout(dropout, **self.layer_options)

    def _distribute_heads(self, count: int, key_value_count: int | None) -> tuple[Heads, ...]:
        key_value_count = count if key_value_count is None else key_value_count
        if count < 1 or self.hidden_size % count:
            raise ValueError(
                f"hidden_size={self.hidden_size} must be a multiple of num_attention_heads={count}."
            )
        if key_value_count < 1 or count % key_value_count:
            raise ValueError(
                f"num_attention_heads={count} must be a multiple of "
                f"num_key_value_heads={key_value_count}."
            )
        self.num_attention_heads, self.num_key_value_heads = count, key_value_count
        self.head_dim = self.hidden_size // count
        self.head_partition = Partition.balanced(count, self.parallel.tp_size)
        by_rank = Heads(Span(0, count), count // key_value_count).divided(self.head_partition)
        self.local_heads = by_rank[self.parallel.tp_rank]
        self.num_attention_heads_per_partition = self.local_heads.query.size
        self.num_key_value_heads_per_partition = self.local_heads.key_value.size
        self.cp_size = self.parallel.cp_size
        return by_rank

    def _projection(self, width: int, bias: bool, *parts: list[Span]) -> ColumnParallelLinear:
        features = sum(max(span.stop for span in part) for part in parts)
        # This layer gathers the tokens once for all its projections.
        return ColumnParallelLinear(
            width, features, bias, parts=parts, parallel=self.parallel, sequence_parallel=False
        )

    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Attend. The result is cut and laid out like `query`.

        Args:
            query: this rank's tokens, [s, b, d] or, with `input_layout="bsh"`, [b, s, d].
            key: the tokens that keys and values come from; `query` if None.
            mask: [b, sk], [b, sq, sk] or 4-D, for the whole sequence. True hides a key; floats
                are added to the scores.
            rotary_pos_emb: one table or a (query, key) pair, for this rank's CP chunk.
            cu_seqlens: the borders of packed documents in the whole sequence, from 0.
            cache: takes the place of the attention kernel during generation.
            partition: how `query` is cut. Without it, the ranks tell each other their lengths.
            key_partition: the same for `key`.
        """
        inputs = (query, key, input_layout, rotary_pos_emb)
        call = check_call(self, *inputs, partition, key_partition, mask, cu_seqlens, cache)
        if cache is None:
            core = build_core(self, call.x, call.queries, call.keys, mask, cu_seqlens)
        else:
            core = Core(self.local_heads, partial(cache.attend, self))
        return run_route(self, call, core)

    # MindSpeed-MM's stages, which subclasses override. Each runs one part of the route.

    @stage_method
    @raises_on_all_ranks(attention_checks)
    def function_before_core_attention(
        self,
        query: Tensor,
        key: Tensor | None = None,
        input_layout: str = "sbh",
        rotary_pos_emb: Rotary = None,
        *,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> QKV:
        """Project, split heads, normalise and rotate. The results are [s/cp, b, h/tp, e]."""
        inputs = (query, key, input_layout, rotary_pos_emb, partition, key_partition)
        call = check_call(self, *inputs, method="function_before_core_attention")
        overridden = self._replaces("get_query_key_value_tensors")
        return route.project(InputProjections(self, call, overridden).reading(call))

    @stage_method
    def get_query_key_value_tensors(
        self, hidden_states: Tensor, key_value_states: Tensor | None = None
    ) -> QKV:
        """Project this rank's whole CP chunk, [s/cp, b, d], to three of [s/cp, b, h/tp e]."""
        source = hidden_states if key_value_states is None else key_value_states
        if self.is_qkv_concat:
            sizes = [span.size for span in self.proj_qkv.shard.local_spans]
            q, k, v = self.proj_qkv(hidden_states).split(sizes, dim=-1)
            return q, k, v
        q = self.proj_q(hidden_states)
        if self.is_kv_concat:
            k, v = self.proj_kv(source).tensor_split(2, dim=-1)
            return q, k, v
        return q, self.proj_k(source), self.proj_v(source)

    @stage_method
    @raises_on_all_ranks(attention_checks)
    def core_attention_flash(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Attend across the CP ranks, from three of [s/cp, b, h/tp, e] to [s/cp, b, h/tp e].

        The partitions are those of the layer's inputs, or of their CP chunks.
        """

        inputs = (query, key, value, mask, cu_seqlens, partition, key_partition)
        queries, keys = check_core_call(self, *inputs)
        core = self._softmax_core(query, queries, keys, mask, cu_seqlens)
        return route.attend(core, query, key, value)

    @stage_method
    def function_after_core_attention(
        self,
        core_attn_out: Tensor,
        output_layout: str = "sbh",
        *,
        partition: Partition | None = None,
    ) -> Tensor:
        """Apply `proj_out` and dropout to [s/cp, b, h/tp e], and keep this rank's own tokens.

        Without a `partition`, those are the tokens that the first stage was last given.
        """
        check_layout(output_layout)
        if partition is None and self.token_axes.tp.size > 1:
            partition = recall_partition(self, core_attn_out)
        out = project_out(self.proj_out, core_attn_out.flatten(2), self.token_axes, partition)
        return swapped(self.dropout(out, partition=partition), output_layout)

    def _softmax_core(
        self,
        like: Tensor,
        queries: TokenLayout,
        keys: TokenLayout,
        mask: Tensor | None,
        cu_seqlens: CumulativeLengths | None,
    ) -> SoftmaxCore:
        scores = Scores(like.shape[1], self.num_attention_heads, queries.length, keys.length)
        hidden = build_mask(
            mask, scores, causal=self.causal, window=self.sliding_window, cu_seqlens=cu_seqlens
        )
        return in_head_groups(self, SoftmaxCore, like, queries.over_cp, keys.over_cp, hidden)

    @property
    def _uses_dropout(self) -> bool:
        return self.training and max(self.attention_dropout, self.dropout.p) > 0
