"""The attention kernel as a module, for layers that bring their own projections."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import KernelOptions, SoftmaxCore
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.partition import Span

from ._masks import Scores, build_mask, describe_mask, note_masks
from .argument_types import CumulativeLengths, Mask
from .call import (
    LocalTokens,
    Replicated,
    Stream,
    check_kernel_options,
    common_facts,
    inspect_heads,
    kernel_settings,
    layouts_of,
    uncompiled_under_block_masks,
)


class FlashAttention(ParallelLayer):
    """The fused attention kernel as a module, for layers that have their own projections.

    It works on whichever heads the caller holds. It has no parameters.

    Args:
        softmax_scale: the factor on the scores. None means `1 / sqrt(e)`.
        attention_dropout: the dropout rate on the probabilities.
        fa_layout: the inner layout of the NPU kernel: "sbh", "bsnd", "bnsd" or "tnd". It changes no
            result.
        causal: whether a query sees no later key. Unequal lengths align at their ends.
        sliding_window: a query sees only keys that are fewer than this many positions away.
        context_parallel: True if the inputs are this rank's CP chunks, or False if they hold the
            full sequence. None follows MindSpeed-MM: the full sequence under Ulysses, where the
            caller makes the all-to-alls, and chunks under the ring and the hybrid.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        fa_layout: str = "sbh",
        *,
        causal: bool = False,
        sliding_window: int | None = None,
        context_parallel: bool | None = None,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        check_kernel_options(attention_dropout, fa_layout, sliding_window)
        self.softmax_scale, self.attention_dropout = softmax_scale, attention_dropout
        self.fa_layout, self.causal, self.sliding_window = fa_layout, causal, sliding_window
        if context_parallel is None:
            context_parallel = self.parallel.groups.ring.size > 1
        self.context_parallel = context_parallel

    def _input_checks(self, keywords: Mapping[str, Any]) -> InputChecks:
        on_chunks = self._axes(keywords.get("context_parallel")).size > 1
        return InputChecks.ALWAYS if on_chunks else InputChecks.NEVER

    def _axes(self, context_parallel: bool | None) -> TokenAxes:
        on_chunks = self.context_parallel if context_parallel is None else context_parallel
        return TokenAxes(self.parallel.groups.cp if on_chunks else ALONE, ALONE)

    @uncompiled_under_block_masks
    @raises_on_all_ranks(_input_checks)
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Mask | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        partition: Partition | None = None,
        key_partition: Partition | None = None,
        context_parallel: bool | None = None,
    ) -> Tensor:
        """Attend from `query` to `key`.

        With `context_parallel`, all ranks of the replica must call it. Without it, nothing is sent,
        and `s/cp` below is the full length.

        Args:
            query: `[s/cp, b, h, e]`, where `h` counts the heads on this rank.
            key: `[t/cp, b, kv, e]`, where `kv` divides `h`.
            value: `[t/cp, b, kv, e]`.
            attention_mask: `[b, t]`, `[b, s, t]` or `[b, h, s, t]`, for the full sequence and this
                rank's heads. True hides a key. Floats are added to the scores. Or torch's
                `BlockMask` of `[b or 1, h or 1, s, t]`, likewise.
            cu_seqlens: the borders of packed documents in the full sequence, such as
                `[0, 7, 8, 12]`. A token attends only within its document.
            partition: how the queries are sharded over the CP ranks, as from
                `parallel.partition(s, over="cp")`. Without it, the ranks first gather their
                lengths.
            key_partition: the same for the keys. None means `partition`.
            context_parallel: replaces the module's setting for this call.

        Returns:
            `[s/cp, b, h e]`.
        """
        self.parallel.check_usable()
        note_masks(self, "forward", attention_mask, cu_seqlens)
        dropout = self.attention_dropout if self.training else 0.0

        def inspect() -> list[LocalTokens]:
            held = inspect_heads(query, key, value)
            if query.shape[2] != _ratio(query, key) * key.shape[2]:
                raise ValueError(
                    f"{query.shape[2]} query heads must be a multiple of {key.shape[2]} key heads."
                )
            return held

        def inspect_with_mask() -> list[LocalTokens]:
            # The mask covers this rank's heads, so only CP ranks have to agree on it.
            queries, keys = inspect()
            form = f"{queries.form}, with the mask {describe_mask(attention_mask)}"
            return [queries._replace(form=form), keys]

        def common(shared: Replicated) -> dict[str, Any]:
            shared.along_cp.update(kernel_settings(self), attention_mask=attention_mask)
            return common_facts(query, query.shape[1], None, cu_seqlens, dropout > 0)

        axes = self._axes(context_parallel)
        if axes.size == 1:
            queries, keys = (axes.balanced(held.tokens) for held in inspect())
        else:
            keys_partition = partition if key_partition is None else key_partition
            queries, keys = layouts_of(
                self,
                "forward",
                [Stream("query", axes, partition), Stream("key", axes, keys_partition)],
                inspect if torch.compiler.is_compiling() else inspect_with_mask,
                common,
            )
        mask = build_mask(
            attention_mask,
            Scores(query.shape[1], query.shape[2], queries.length, keys.length),
            query,
            causal=self.causal,
            window=self.sliding_window,
            cu_seqlens=cu_seqlens,
        )
        heads = Heads(Span(0, query.shape[2]), _ratio(query, key))
        options = KernelOptions(self.softmax_scale, dropout, self.fa_layout)
        core = SoftmaxCore(self.parallel, heads, queries.over_cp, keys.over_cp, mask, options)
        core.in_groups(query, math.prod(query.shape[1:]), key.shape[2])
        return route.attend(core, query, key, value)


def _ratio(query: Tensor, key: Tensor) -> int:
    return max(query.shape[2] // max(key.shape[2], 1), 1)
