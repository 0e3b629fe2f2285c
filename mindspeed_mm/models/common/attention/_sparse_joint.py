"""`MultiHeadSparseMMAttentionSBH`, the skip-sparse form of joint attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from mindspeed_mm.models.common.linear import RowParallelLinear
from mindspeed_mm.models.common.normalize import FP32LayerNorm, RMSNorm
from mindspeed_mm.models.common.streams import joined
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import QKV, SoftmaxCore
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.collectives import all_gather

from ._axial_rope import AxialRope, read_tables
from ._inputs import Call
from ._joint_call import JointInput, check_joint_call, mask_in_rank_order
from ._masks import Scores, build_mask, note_masks
from ._output import OutputProjection, OverriddenOutput
from ._overrides import STAGES
from ._parts import in_head_groups
from ._projections import InputProjections
from ._sparse import MultiHeadSparseAttentionSBH
from ._sparse_core import Regrouping, SparseJointCore
from ._structure import compare_structure
from .argument_types import Mask
from .call import attention_checks, uncompiled_under_block_masks

_NORMS = {"rms_norm": RMSNorm, "fp32_layer_norm": FP32LayerNorm}
_NO_STAGES = (
    "MultiHeadSparseMMAttentionSBH has no stages to call or to override, and is neither causal "
    "nor windowed. Call the layer itself, with an attention_mask if needed."
)


class _StreamView:
    """The modules of one stream, under the names that `ParallelAttention` gives them."""

    is_qkv_concat = is_kv_concat = whole_key = _has_gate = False
    _rotary_dim = None
    split_kv_in_forward = True

    def __init__(self, layer: Any, prefix: str, width: int, rope: AxialRope | None) -> None:
        self.parallel, self.local_heads = layer.parallel, layer.local_heads
        self.head_dim, self.query_dim, self.key_dim, self.rope = layer.head_dim, width, width, rope
        self.causal, self.sliding_window, self.softmax_scale = False, None, layer.softmax_scale
        self._uses_dropout = layer._uses_dropout
        self._modules = {f"proj_{x}": getattr(layer, f"{prefix}proj_{x}") for x in "qkv"}
        self.proj_q, self.proj_k, self.proj_v = self._modules.values()
        self.q_norm, self.k_norm = (getattr(layer, f"norm_{prefix}proj_{x}") for x in "qk")
        self.use_qk_norm = self.q_norm is not None or self.k_norm is not None

    def get_query_key_value_tensors(self, x: Tensor, source: Tensor) -> QKV:
        return self.proj_q(x), self.proj_k(source), self.proj_v(source)


class MultiHeadSparseMMAttentionSBH(MultiHeadSparseAttentionSBH):
    """The skip-sparse joint attention of Open-Sora-Plan 1.5, over a video and a text.

    The video's tokens form `n` groups, as in `MultiHeadSparseAttentionSBH`. The full text joins
    each group, and gets the mean of its `n` results. Any lengths will do.

    The state dict has `proj_q`, `proj_k`, `proj_v` and `proj_out` for the video, sharded as in
    `ParallelAttention`. The text's have the prefix `added_`. A QK norm adds `norm_proj_q`,
    `norm_proj_k`, `norm_added_proj_q` and `norm_added_proj_k`, which are replicated.

    Args:
        query_dim: the width of the video's tokens.
        key_dim: None, or `query_dim`.
        num_heads: the number of heads, `h`. They are sharded over the TP ranks.
        head_dim: the head size, `e`.
        added_kv_proj_dim: the width of the text's tokens. It must be given.
        dropout: the dropout rate on the video's output.
        proj_qkv_bias: whether the input projections of both streams have a bias.
        proj_out_bias: whether the output projections have a bias.
        sparse1d: whether to attend in groups at all.
        sparse_n: the number of groups, `n`.
        sparse_group: whether token `i` is in group `(i // n) % n`, rather than `i % n`.
        is_cross_attn: must be False.
        context_pre_only: whether the text has no `added_proj_out`. Its output is then the heads'
            results, `h e` wide.
        qk_norm: None, "rms_norm" or "fp32_layer_norm", on the queries and keys of each head.
        eps: the epsilon of the QK norms.
        elementwise_affine: whether the QK norms have parameters.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int | None,
        num_heads: int,
        head_dim: int,
        added_kv_proj_dim: int | None = None,
        dropout: float = 0.0,
        proj_qkv_bias: bool = False,
        proj_out_bias: bool = True,
        sparse1d: bool = False,
        sparse_n: int | None = None,
        sparse_group: bool | None = None,
        is_cross_attn: bool = False,
        context_pre_only: bool = False,
        qk_norm: str | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
    ) -> None:
        if is_cross_attn or key_dim not in (None, query_dim) or added_kv_proj_dim is None:
            raise ValueError(
                f"Got is_cross_attn={is_cross_attn}, key_dim={key_dim} and added_kv_proj_dim="
                f"{added_kv_proj_dim}, but this layer attends within a video and a text. Pass "
                "False, None and the text's width, or use MultiHeadSparseAttentionSBH."
            )
        if qk_norm is not None and qk_norm not in _NORMS:
            raise ValueError(f"qk_norm={qk_norm!r} must be None or one of {list(_NORMS)}.")
        super().__init__(
            *(query_dim, None, num_heads, num_heads * head_dim),
            *(proj_qkv_bias, proj_qkv_bias, proj_qkv_bias, proj_out_bias),
            dropout=dropout,
            sparse1d=sparse1d,
            sparse_n=sparse_n,
            sparse_group=sparse_group,
            attention_dropout=0.0,
            parallel=parallel,
            sequence_parallel=sequence_parallel,
        )
        self.inner_dim, self.added_kv_proj_dim = self.hidden_size, added_kv_proj_dim
        self.context_pre_only = context_pre_only

        def norm() -> nn.Module | None:
            if qk_norm is None:
                return None
            build = _NORMS[qk_norm]
            return build(head_dim, eps, elementwise_affine=elementwise_affine, parallel=parallel)

        self.norm_proj_q, self.norm_proj_k = norm(), norm()
        self.norm_added_proj_q, self.norm_added_proj_k = norm(), norm()
        features = list(self.head_partition.scaled(head_dim).spans)
        self.added_proj_k, self.added_proj_v, self.added_proj_q = (
            self._projection(added_kv_proj_dim, proj_qkv_bias, features) for _ in range(3)
        )
        if not context_pre_only:
            self.added_proj_out = RowParallelLinear(
                *(self.inner_dim, added_kv_proj_dim, proj_out_bias),
                parts=[features],
                **self.layer_options,
            )

    @uncompiled_under_block_masks
    @raises_on_all_ranks(attention_checks)
    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        frames: int,
        height: int,
        width: int,
        attention_mask: Mask | None = None,
        video_rotary_emb: Sequence[Tensor] | None = None,
        *,
        partition: Partition | None = None,
        text_partition: Partition | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attend over both streams. All ranks of the replica must call it.

        With `sparse1d`, `frames`, `height` and `width` must multiply to the length of the full
        video or of a CP chunk. The groups do not depend on them.

        Args:
            hidden_states: `[s/(cp tp), b, query_dim]`, this rank's tokens of the video.
            encoder_hidden_states: `[t/(cp tp), b, added_kv_proj_dim]`, its tokens of the text.
            frames: the number of frames of the video's grid of tokens.
            height: the number of rows of that grid.
            width: the number of columns of that grid.
            attention_mask: as for `ParallelAttention`, over the full video and then the full text.
                A tensor with a batch of `n b` is taken as regrouped: its groups are outermost, and
                it covers one group of the video, padded to a multiple of `n * n`, then the text.
            video_rotary_emb: `(cos_t, sin_t, cos_y, sin_y, cos_x, sin_x)` for this rank's CP chunk
                of the video, each `[s/cp, b or 1, 1, width]`. Each axis rotates its own slice of a
                head, so the three widths sum to `e`. The text is not rotated.
            partition: how the video is sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            text_partition: the same for the text.

        Returns:
            The video's output, shaped and sharded like `hidden_states`.
            The text's output, sharded like `encoder_hidden_states`.
        """
        self._check_pattern()
        if self.causal or self.sliding_window or any(self._replaces(name) for name in STAGES):
            raise ValueError(_NO_STAGES)
        note_masks(self, "forward", attention_mask, None)
        rope, table = None, None
        if video_rotary_emb is not None:
            rope, table = read_tables(video_rotary_emb, self.head_dim)
        of_video = _StreamView(self, "", self.query_dim, rope)
        of_text = _StreamView(self, "added_", self.added_kv_proj_dim, None)
        videos, texts = check_joint_call(
            self,
            JointInput(of_video, hidden_states, table, partition),
            JointInput(of_text, encoder_hidden_states, None, text_partition),
            attention_mask,
            replicated={"sparse pattern": (self.sparse1d, self.sparse_n, self.sparse_group)},
            grid=(frames, height, width) if self.sparse1d else None,
        )
        video = Call(hidden_states, None, "sbh", table, videos, videos)
        text = Call(encoder_hidden_states, None, "sbh", None, texts, texts)
        compare_structure(self, video, list)

        inputs = [
            InputProjections(view, call, overridden=False).reading(call)
            for view, call in ((of_video, video), (of_text, text))
        ]
        core = self._joint_core(hidden_states, videos.over_cp, texts.over_cp, attention_mask)
        video_output = OutputProjection(self.proj_out, self.dropout, video, self.head_dim)
        text_output = self._text_output(text)
        video_out, text_out = route.run(inputs, core, [video_output, text_output])
        return video_output.finish(video_out), text_output.finish(text_out)

    def function_before_core_attention(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since the inherited stages know only one stream."""
        raise ValueError(_NO_STAGES)

    def _replaces(self, stage: str) -> bool:
        ours = getattr(MultiHeadSparseMMAttentionSBH, stage)
        return stage in self.__dict__ or getattr(type(self), stage) is not ours

    def _joint_core(
        self, like: Tensor, video: Partition, text: Partition, mask: Mask | None
    ) -> SoftmaxCore:
        batch, both = like.shape[1], joined(video, text)
        build: Any = SoftmaxCore
        streams, arguments = (video, text), (both, both)
        if self._is_sparse:
            regrouping = Regrouping(self._pattern, self.parallel, video)
            mask = self._group_mask(mask, batch, video.total, like.device, text.total)
            streams = regrouping.rows, text.merged(len(text) // len(regrouping.rows))
            build, arguments = partial(SparseJointCore, regrouping), (video, text)
        size = streams[0].total + text.total
        scores = Scores(self._pattern.groups * batch, self.num_attention_heads, size, size)
        hidden = build_mask(mask_in_rank_order(mask, scores, *streams), scores, like)
        return in_head_groups(self, build, like, *arguments, hidden)

    def _text_output(self, call: Call) -> OutputProjection:
        if not self.context_pre_only:
            return OutputProjection(self.added_proj_out, None, call, self.head_dim)

        def all_heads(features: Tensor, _: str) -> Tensor:
            widths, layout = self.head_partition.scaled(self.head_dim), call.queries
            full = all_gather(features, 2, self.parallel.groups.tp, widths)
            return layout.over_tp.span(layout.axes.tp.rank).of(full, 0)

        return OverriddenOutput(all_heads, call)
