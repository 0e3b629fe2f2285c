"""`ParallelAttention`, the multi-head attention layer that the others build on."""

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
from ._masks import Scores, build_mask, from_own_rows
from ._output import project_out
from ._overrides import Overridable, stage_method
from ._parts import build_core, in_head_groups, run_route, with_gate
from ._projections import InputProjections, projection_by_heads
from ._qk_norm import build_qk_norm
from ._sinks import Sinks
from .argument_types import (
    AttnType,
    CumulativeLengths,
    KeyValueCache,
    Mask,
    Rope,
    as_attention_type,
)
from .call import attention_checks, check_kernel_options, uncompiled_under_block_masks
from .options import check_rotary_dim


class ParallelAttention(Overridable):
    """Multi-head attention that gives one device's results in any layout.

    The heads are sharded over the TP ranks, and the sequence over the CP ranks. Any length and any
    head count will do, even if a rank is left without tokens or heads. The steps are: input
    projections, QK norm, RoPE, attention, gate, `proj_out`, dropout.

    The state dict has these keys, shown with their full shapes. `kv` is `num_key_value_heads`. Each
    projection also has a `bias` if its flag is set.

    - `proj_q.weight`: `[h e, query_dim]`, with its rows sharded by head. With `output_gate` it is
      `[h 2 e, query_dim]`, and each head has the rows of its query, then those of its gate.
    - `proj_k.weight`, `proj_v.weight`: `[kv e, key_dim]`. A rank holds the heads that its queries
      read.
    - `proj_qkv.weight` or `proj_kv.weight` replaces those that it fuses. It stacks all query rows,
      then all key rows, then all value rows.
    - `proj_out.weight`: `[query_dim, h e]`, with its columns sharded. Its bias is replicated.
    - `q_norm.weight`, `k_norm.weight`: `[e]`, replicated. A layer norm also has a `bias`. With
      `qk_norm_across_heads` they are `[h e]` and `[kv e]`, sharded by head.
    - `sinks.weight`: `[h]`, sharded by head, with `learned_sinks`. They start at 0.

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
        norm_type: "layernorm", "rmsnorm" or "zero_centered_rmsnorm". The QK norm requires it.
        norm_elementwise_affine: whether the QK norms have parameters.
        norm_eps: the epsilon of the QK norms.
        is_qkv_concat: whether self-attention has one fused `proj_qkv`. It then takes no `key`.
        attention_type: whether this is self-attention or cross-attention. See `AttnType`.
        is_kv_concat: whether cross-attention has one fused `proj_kv`.
        fa_layout: the inner layout of the NPU kernel. It changes no result.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        split_kv_in_forward: False if `key` is replicated over the CP ranks. Under sequence
            parallelism it is still sharded over the TP ranks. If the CP chunks are equally long, a
            mask may then have only the `s/cp` rows of this rank's chunk.
        num_key_value_heads: a divisor of `h`, for grouped-query attention. None means `h`.
        causal: whether a query sees no later key. Unequal lengths align at their ends.
        sliding_window: a query sees only keys that are fewer than this many positions away.
        whole_key: whether `key` is replicated on every rank, as a prompt usually is.
        attention_dropout: the dropout rate on the probabilities. Its mask depends on the layout.
        qk_norm_across_heads: whether one RMS norm spans all heads, as in Wan.
        softmax_scale: the factor on the scores. None means `1 / sqrt(e)`.
        output_gate: whether each head's result is multiplied by the sigmoid of a gate, as in
            Qwen3.5. The gate is projected from the input together with the queries.
        learned_sinks: whether each head has a learned score that takes part in the softmax but has
            no value, as in gpt-oss. It is not scaled.
        rotary_dim: how many of a head's first features the `rope` rotates. Build the rope for that
            width. None means all.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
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
        output_gate: bool = False,
        learned_sinks: bool = False,
        rotary_dim: int | None = None,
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
        check_rotary_dim(rotary_dim, self.head_dim, rope)
        # Private, since a subclass may have a gate or sinks of its own under the public names.
        self._has_gate, self._has_sinks, self._rotary_dim = output_gate, learned_sinks, rotary_dim
        q_rows = [span.scaled(2) for span in q] if output_gate else q
        # Models pass both flags to all their layers, and each applies to one kind of attention.
        self.is_qkv_concat = is_qkv_concat and self.attention_type is AttnType.self_attn
        self.is_kv_concat = is_kv_concat and self.attention_type is AttnType.cross_attn
        if self.is_qkv_concat:
            self.proj_qkv = self._projection(query_dim, proj_q_bias, q_rows, kv, kv)
        else:
            self.proj_q = self._projection(query_dim, proj_q_bias, q_rows)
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
        if learned_sinks:
            self.sinks = Sinks(self.head_partition, self.parallel)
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
        return projection_by_heads(width, bias, parts, self.parallel)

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
    ) -> Tensor:
        """Attend from `query` to `key`. All ranks of the replica must call it.

        A query that sees no key gives zeros before `proj_out`.

        Args:
            query: `[s/(cp tp), b, query_dim]`, this rank's tokens.
            key: `[t/(cp tp), b, key_dim]`, the source of the keys and values, or `[t, b, key_dim]`
                with `whole_key`. None means `query`.
            mask: `[b, t]`, `[b, s, t]` or `[b, h, s, t]`, for the full sequence and replicated.
                True hides a key. Floats are added to the scores. In 4-D, a dim of size 1 is
                broadcast. Or torch's `BlockMask` of `[b or 1, h or 1, s, t]`.
            input_layout: "sbh", or "bsh" if `query`, `key` and the result have the batch first.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`. A pair holds a table or None for the
                queries, then for the keys.
            cu_seqlens: the borders of packed documents in the full sequence, such as
                `[0, 7, 8, 12]`. A token attends only within its document.
            cache: the KV cache of the inference engine, which replaces the attention kernel. It
                excludes `mask`, `cu_seqlens`, sinks and context parallelism.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            key_partition: the same for `key`.

        Returns:
            `[s/(cp tp), b, query_dim]`, sharded like `query`.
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
        """Run the first stage: the input projections, the QK norm and RoPE.

        The arguments are those of `forward`. All ranks of the replica must call it.

        Returns:
            The queries, keys and values of this rank's CP chunk, each `[s/cp, b, heads/tp, e]`.
            With `output_gate`, each query is followed by its gate, and so is `2 e` wide.
        """
        inputs = (query, key, input_layout, rotary_pos_emb, partition, key_partition)
        call = check_call(self, *inputs, method="function_before_core_attention")
        overridden = self._replaces("get_query_key_value_tensors")
        return route.project(InputProjections(self, call, overridden).reading(call))

    @stage_method
    def get_query_key_value_tensors(
        self, hidden_states: Tensor, key_value_states: Tensor | None = None
    ) -> QKV:
        """Apply the input projections. Override this to use projections of your own.

        The tokens have been all-gathered already, so build a `ColumnParallelLinear` for use here
        with `sequence_parallel=False`.

        Args:
            hidden_states: `[s/cp, b, query_dim]`, this rank's CP chunk.
            key_value_states: `[t/cp, b, key_dim]`. None means `hidden_states`.

        Returns:
            The queries, keys and values, each `[tokens, b, heads/tp e]`. With `output_gate`, the
            queries are as `proj_q` gives them.
        """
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
    @uncompiled_under_block_masks
    @raises_on_all_ranks(attention_checks)
    def core_attention_flash(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Mask | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
    ) -> Tensor:
        """Run the second stage: attention across the CP ranks.

        All ranks of the replica must call it. `mask` and `cu_seqlens` are as in `forward`.

        Args:
            query: `[s/cp, b, h/tp, e]`, from the first stage. If it comes with its gate, the result
                is gated. `forward` gives an override the queries alone, and gates afterwards.
            key: `[t/cp, b, kv/tp, e]`.
            value: `[t/cp, b, kv/tp, e]`.
            partition: that of the layer's input, or of its CP chunks.
            key_partition: the same for the keys.

        Returns:
            `[s/cp, b, h/tp e]`.
        """
        has_gate = self._has_gate and query.shape[-1] == 2 * self.head_dim
        ungated = query[..., : self.head_dim] if has_gate else query
        inputs = (ungated, key, value, mask, cu_seqlens, partition, key_partition)
        queries, keys = check_core_call(self, *inputs)
        core = self._softmax_core(query, queries, keys, mask, cu_seqlens)
        return route.attend(with_gate(self, core) if has_gate else core, query, key, value)

    @stage_method
    def function_after_core_attention(
        self,
        core_attn_out: Tensor,
        output_layout: str = "sbh",
        *,
        partition: Partition | None = None,
    ) -> Tensor:
        """Run the last stage: `proj_out`, then dropout. All ranks of the replica must call it.

        Args:
            core_attn_out: `[s/cp, b, h/tp e]`, from the second stage.
            output_layout: "sbh", or "bsh" to put the batch first.
            partition: how to shard the result. None means as the first stage's last input was.

        Returns:
            `[s/(cp tp), b, query_dim]`, this rank's tokens.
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
        mask: Mask | None,
        cu_seqlens: CumulativeLengths | None,
    ) -> SoftmaxCore:
        scores = Scores(like.shape[1], self.num_attention_heads, queries.length, keys.length)
        if not self.split_kv_in_forward:
            mask = from_own_rows(mask, queries.over_cp)
        hidden = build_mask(
            mask,
            scores,
            like,
            causal=self.causal,
            window=self.sliding_window,
            cu_seqlens=cu_seqlens,
        )
        return in_head_groups(self, SoftmaxCore, like, queries.over_cp, keys.over_cp, hidden)

    @property
    def _uses_dropout(self) -> bool:
        return self.training and max(self.attention_dropout, self.dropout.p) > 0
