"""`ParallelAttention`: projections cut over TP ranks, around attention cut over CP ranks.

Shapes: s tokens, b batch, d width, h heads, e head size; `s/cp` is one rank's share.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import QKV, KernelOptions, SoftmaxCore
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import Core, Input
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.partition import Span

from ._inputs import Call, Rotary, check_layout, inspect_inputs, rotary_pair, swapped
from ._masks import Scores, build_mask, note_masks
from ._output import OutputProjection, OverriddenOutput, project_out
from ._overrides import OPTIONAL_MODULES, overridden_core, refuse_uncalled
from ._projections import InputProjections, OverriddenProjections
from ._qk_norm import build_qk_norm
from ._structure import compare_structure
from .argument_types import CumulativeLengths, KeyValueCache, Rope, Side
from .call import (
    Held,
    Replicated,
    Stream,
    attention_checks,
    check_kernel_options,
    common_facts,
    inspect_heads,
    kernel_settings,
    layouts_of,
    table_facts,
)


class AttnType(Enum):
    self_attn = 1
    cross_attn = 2


class ParallelAttention(ParallelLayer):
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

    _added_modules: tuple[str, ...] = ()  # optional ones that were assigned after building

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
        self.hidden_size, self.attention_type = hidden_size, _attention_type(attention_type)
        self.causal, self.sliding_window, self.rope = causal, sliding_window, rope
        self.whole_key, self.split_kv_in_forward = whole_key, split_kv_in_forward
        self.fa_layout, self.softmax_scale = fa_layout, softmax_scale
        self.attention_dropout = dropout if attention_dropout is None else attention_dropout
        check_kernel_options(self.attention_dropout, fa_layout, sliding_window)
        self._last_partition: Partition | None = None

        by_rank = self._deal_heads(num_attention_heads, num_key_value_heads)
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONAL_MODULES and name not in self._modules:
            self._added_modules += (name,)
        super().__setattr__(name, value)
        if name in _STAGES and name in self._modules:
            # Python finds a method of the class before torch looks among the submodules.
            self.__dict__.pop(name, None)
            if isinstance(value, nn.Module):
                self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self.__dict__.pop(name, None)

    def _build_output(self, features: list[Span], bias: bool, dropout: float) -> None:
        self.proj_out = RowParallelLinear(
            self.hidden_size, self.query_dim, bias, parts=[features], **self.layer_options
        )
        self.dropout = Dropout(dropout, **self.layer_options)

    def _deal_heads(self, count: int, key_value_count: int | None) -> tuple[Heads, ...]:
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
        call = self._check(*inputs, partition, key_partition, mask, cu_seqlens, cache)
        if cache is None:
            core = self._core(call.x, call.queries, call.keys, mask, cu_seqlens)
        else:
            core = Core(self.local_heads, partial(cache.attend, self))
        return self._run(call, core)

    # MindSpeed-MM's stages, which subclasses override. Each runs one part of the route.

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
        call = self._check(*inputs, method="function_before_core_attention")
        overridden = self._replaces("get_query_key_value_tensors")
        return route.project(InputProjections(self, call, overridden).reading(call))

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

        def inspect() -> list[Held]:
            held = inspect_heads(query, key, value)
            expected = self.local_heads.query.size, self.local_heads.key_value.size
            if (query.shape[2], key.shape[2]) != expected:
                raise ValueError(
                    f"Query and key have {query.shape[2]} and {key.shape[2]} heads, but this rank "
                    f"holds {expected}. Pass the results of function_before_core_attention."
                )
            return held

        def common(shared: Replicated) -> dict[str, Any]:
            shared.everywhere.update(kernel_settings(self), mask=mask)
            return common_facts(query, query.shape[1], mask, cu_seqlens, self._draws)

        note_masks(self, "core", mask, cu_seqlens)
        query_axes, key_axes = (TokenAxes(a.cp, ALONE) for a in (self.token_axes, self._key_axes))
        queries, keys = layouts_of(
            self,
            "core_attention_flash",
            [Stream("query", query_axes, partition), Stream("key", key_axes, key_partition)],
            inspect,
            common,
        )
        core = self._softmax_core(query, queries, keys, mask, cu_seqlens)
        return route.attend(core, query, key, value)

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
            partition = self._recall_partition(core_attn_out)
        out = project_out(self.proj_out, core_attn_out.flatten(2), self.token_axes, partition)
        return swapped(self.dropout(out, partition=partition), output_layout)

    # The three parts

    def _run(self, call: Call, core: Core) -> Tensor:
        output = self._output(call)
        (out,) = route.run([self._projections(call)], core, [output])
        return output.finish(out)

    def _projections(self, call: Call, side: Side | None = None) -> Input:
        if self._added_modules and self._is_as_shipped():
            refuse_uncalled(self, self._added_modules)
        compare_structure(self, call, lambda: [name for name in _STAGES if self._replaces(name)])
        if self._replaces("function_before_core_attention"):
            return OverriddenProjections(self, call, side).reading(call)
        overridden = self._replaces("get_query_key_value_tensors")
        return InputProjections(self, call, overridden, side).reading(call)

    def _core(
        self,
        like: Tensor,
        queries: TokenLayout,
        keys: TokenLayout,
        mask: Tensor | None,
        cu_seqlens: CumulativeLengths | None = None,
    ) -> Core:
        """Return the core for tokens with the batch and the device of `like`, [s, b, ...]."""
        if not self._replaces("core_attention_flash"):
            return self._softmax_core(like, queries, keys, mask, cu_seqlens)
        attend = overridden_core(self.core_attention_flash, queries, keys, mask, cu_seqlens)
        return Core(self.local_heads, attend)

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
        return self._in_groups(SoftmaxCore, like, queries.over_cp, keys.over_cp, hidden)

    def _in_groups(
        self, build: Callable[..., SoftmaxCore], like: Tensor, *args: Any
    ) -> SoftmaxCore:
        """Build a core with this layer's heads and options, in the groups that suit its size."""
        dropout, tp = self.attention_dropout if self.training else 0.0, self.parallel.tp_size
        options = KernelOptions(self.softmax_scale, dropout, self.fa_layout)
        core = build(self.parallel, self.local_heads, *args, options)
        per_token = like.shape[1] * self.hidden_size // tp
        return core.in_groups(like, per_token, -(-self.num_key_value_heads // tp))

    def _output(self, call: Call) -> OutputProjection:
        if self._replaces("function_after_core_attention"):
            if call.queries.axes.tp.size > 1 and not torch.compiler.is_compiling():
                self._last_partition = call.queries.partition  # for the stage that it calls
            return OverriddenOutput(self.function_after_core_attention, call)
        return OutputProjection(self.proj_out, self.dropout, call, self.head_dim)

    def _replaces(self, stage: str) -> bool:
        """Say whether a subclass, the instance or a patch of this class has replaced a stage."""
        return stage in self.__dict__ or getattr(type(self), stage) is not _STAGES[stage]

    def _is_as_shipped(self) -> bool:
        """Say whether no code of the user's could call a module that we do not."""
        ours = type(self).__module__.startswith(f"{__package__}.")
        return ours and not any(self._replaces(stage) for stage in _STAGES)

    # Checking a call

    def _recall_partition(self, chunk: Tensor) -> Partition:
        """Return the cut of the tokens whose CP chunks the ranks hold now."""
        chunks, last = self.parallel.partition_of(chunk, 0, over="cp"), self._last_partition
        tp = self.parallel.tp_size
        return last if last is not None and last.merged(tp) == chunks else chunks.subdivided(tp)

    @property
    def _key_axes(self) -> TokenAxes:
        if self.whole_key:
            return TokenAxes(ALONE, ALONE)
        axes = self.token_axes
        return axes if self.split_kv_in_forward else TokenAxes(ALONE, axes.tp)

    @property
    def _draws(self) -> bool:
        return self.training and max(self.attention_dropout, self.dropout.p) > 0

    def _check(
        self,
        query: Tensor,
        key: Tensor | None,
        layout: str,
        rotary: Rotary,
        partition: Partition | None,
        key_partition: Partition | None,
        mask: Tensor | None = None,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        *,
        method: str = "forward",
        replicated: Mapping[str, Any] | None = None,
        grid: Sequence[int] | None = None,
    ) -> Call:
        """Check a call on all ranks, and find where its queries and keys are.

        Args:
            replicated: further inputs that all ranks must share.
            grid: the frames, height and width that the caller states for the queries.
        """
        if cache is not None and (mask is not None or cu_seqlens is not None or self.cp_size > 1):
            raise ValueError("A cache takes no mask, no cu_seqlens and no context parallelism.")
        if cache is not None and self._replaces("core_attention_flash"):
            raise ValueError(
                "This layer's core_attention_flash is overridden, but a cache takes the place of "
                "the core. Call the layer without cache=, or move the change into "
                "function_before_core_attention or function_after_core_attention."
            )
        note_masks(self, "forward", mask, cu_seqlens)
        axes = self.token_axes
        if key is None:
            keys = Stream("key", axes, partition if key_partition is None else key_partition)
        else:
            keys = Stream("key", self._key_axes, key_partition)

        def inspect() -> list[Held]:
            held = inspect_inputs(self, query, key, layout, rotary)
            return held if grid is None else [held[0]._replace(grid=grid), held[1]]

        def common(shared: Replicated) -> dict[str, Any]:
            batch, tables = swapped(query, layout).shape[1], rotary_pair(rotary)
            shared.everywhere.update(kernel_settings(self), mask=mask, **replicated or {})
            shared.add("query", query, axes)
            shared.add("key", key, keys.axes)
            facts = common_facts(query, batch, mask, cu_seqlens, self._draws) | {
                "presence of a key": key is not None,
                "key's dtype": None if key is None else str(key.dtype),
                "input_layout": layout,
            }
            facts |= table_facts("query", tables[0], self.rope, axes, shared)
            if tables[1] is tables[0]:
                return facts
            return facts | table_facts("key", tables[1], self.rope, keys.axes, shared)

        streams = [Stream("query", axes, partition), keys]
        layouts = layouts_of(self, method, streams, inspect, common if cache is None else None)
        if axes.tp.size > 1 and not torch.compiler.is_compiling():
            self._last_partition = layouts[0].partition
        return Call(query, key, layout, rotary, *layouts)


_STAGES = {
    stage.__name__: stage
    for stage in (
        ParallelAttention.function_before_core_attention,
        ParallelAttention.get_query_key_value_tensors,
        ParallelAttention.core_attention_flash,
        ParallelAttention.function_after_core_attention,
    )
}


def _attention_type(value: Any) -> AttnType:
    """Take Megatron's enum too, which has the same values."""
    try:
        return AttnType(getattr(value, "value", value))
    except ValueError:
        raise ValueError(f"attention_type={value!r} must be one of {list(AttnType)}.") from None
