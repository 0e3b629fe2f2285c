"""`JointAttention`, which puts two streams of tokens under one softmax.

A rank joins its own text with its own image tokens, so joining sends nothing and keeps the ranks'
loads even. The joint sequence then alternates between the streams from rank to rank. Attention
does not mind the order, as long as the mask is put in the same one.
"""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.models.common.streams import joined
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE

from ._inputs import Call
from ._joint_call import JointInput, check_joint_call, mask_in_rank_order
from ._masks import Scores
from ._parallel import ParallelAttention
from ._parts import build_core, build_input, build_output
from .argument_types import Mask, Rope
from .call import (
    attention_checks,
    kernel_settings,
    uncompiled_under_block_masks,
)
from .options import layout_name, projection_options


class JointAttention(ParallelLayer):
    """Attention over an image and a text at once, as in MMDiT, Flux and Open-Sora-Plan 1.5.

    Each stream has its own projections. Every token attends to the tokens of both streams.

    The submodules `image` and `text` are `ParallelAttention` layers, and hold all parameters. The
    state dict has `image.proj_q`, `image.proj_k`, `image.proj_v` and `image.proj_out`, each with a
    `weight` and an optional `bias`. A QK norm adds `image.q_norm` and `image.k_norm`. The same keys
    exist under `text.`. The `forward` of these two layers is never called, so hooks on them do not
    run.

    Args:
        dim: the width of the image tokens.
        num_attention_heads: the number of query heads, `h`. They are sharded over the TP ranks.
        hidden_size: the number of heads times the head size, `h e`. None means `dim`.
        text_dim: the width of the text tokens. None means `dim`.
        num_key_value_heads: a divisor of `h`, for grouped-query attention. None means `h`.
        bias: whether all projections have a bias.
        qk_norm: None, "rmsnorm" or "layernorm", on the queries and keys of each head.
        norm_eps: the epsilon of the QK norms.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        dropout: the dropout rate on both outputs.
        attention_dropout: the dropout rate on the probabilities. Its mask depends on the layout.
        text_first: whether the mask lists the text before the image.
        whole_text: whether the text, its table and its output are replicated on every rank.
            Otherwise they are sharded as the image's are.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        dim: int,
        num_attention_heads: int,
        hidden_size: int | None = None,
        *,
        text_dim: int | None = None,
        num_key_value_heads: int | None = None,
        bias: bool = True,
        qk_norm: str | None = None,
        norm_eps: float = 1e-6,
        rope: Rope | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        text_first: bool = True,
        whole_text: bool = False,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.text_first, self.whole_text = text_first, whole_text
        self.layout = layout_name(sequence_dim)
        self.image, self.text = (
            ParallelAttention(
                width,
                None,
                num_attention_heads,
                dim if hidden_size is None else hidden_size,
                **projection_options(bias, qk_norm, norm_eps),
                dropout=dropout,
                rope=rope,
                num_key_value_heads=num_key_value_heads,
                attention_dropout=attention_dropout,
                parallel=self.parallel,
                sequence_parallel=self.sequence_parallel,
            )
            for width in (dim, dim if text_dim is None else text_dim)
        )

    @uncompiled_under_block_masks
    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        image: Tensor,
        text: Tensor,
        mask: Mask | None = None,
        rotary_pos_emb: Tensor | None = None,
        text_rotary_pos_emb: Tensor | None = None,
        *,
        partition: Partition | None = None,
        text_partition: Partition | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attend over both streams. All ranks of the replica must call it.

        Args:
            image: `[s/(cp tp), b, dim]`, this rank's image tokens.
            text: `[t/(cp tp), b, text_dim]`, or `[t, b, text_dim]` with `whole_text`.
            mask: `[b, n]`, `[b, n, n]` or `[b, h, n, n]` with `n = t + s`, replicated. It covers
                the full text and then the full image, or the reverse without `text_first`. True
                hides a key. Floats are added to the scores. Or torch's `BlockMask` of
                `[b or 1, h or 1, n, n]`.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`. It rotates the image tokens.
            text_rotary_pos_emb: the same for the text, or its full table with `whole_text`. Without
                it, the text is not rotated.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            text_partition: the same for the text.

        Returns:
            The image's output, shaped and sharded like `image`.
            The text's output, shaped and sharded like `text`.
        """
        self._refuse_ignored_overrides()
        rotary, text_rotary, dim = rotary_pos_emb, text_rotary_pos_emb, self.sequence_dim
        images, texts = check_joint_call(
            self,
            JointInput(self.image, image, rotary, partition),
            JointInput(self.text, text, text_rotary, text_partition, self.whole_text),
            mask,
        )
        if self.whole_text:  # each rank takes a slice, so that a text token counts once
            texts = self.token_axes.balanced(texts.length)
            text = texts.span.of(text, dim)
            if text_rotary is not None:
                text_rotary = texts.over_cp.span(self.parallel.cp_rank).of(text_rotary, 0)

        streams = [
            (self.image, Call(image, None, self.layout, rotary, images, images)),
            (self.text, Call(text, None, self.layout, text_rotary, texts, texts)),
        ]
        order = -1 if self.text_first else 1
        image, text = self._attend(streams[::order], mask)[::order]
        return image, texts.gather(text, dim) if self.whole_text else text

    def _refuse_ignored_overrides(self) -> None:
        """The streams' layers are not called. Their stages are, with the image's core for both."""
        core = "core_attention_flash"
        if core in self._modules or core in self.__dict__ or self.text._replaces(core):
            raise ValueError(
                "JointAttention has one core for both streams, which is "
                "image.core_attention_flash. Override only that one."
            )
        for name, value in kernel_settings(self.text).items():
            if value and value != getattr(self.image, name):
                raise ValueError(
                    f"text.{name}={value} has no effect, since JointAttention has one core for "
                    f"both streams. Set image.{name}."
                )
        if self.parallel.cp_size > 1 and (self.image.causal or self.image.sliding_window):
            raise ValueError(
                "Under context parallelism, JointAttention cannot be causal or windowed, since "
                "its tokens are not in their natural order. Pass a mask instead."
            )
        if any(type(x).forward is not ParallelAttention.forward for x in (self.image, self.text)):
            raise ValueError(
                "JointAttention never calls the forward of its image and text layers. Override "
                "function_before_core_attention or function_after_core_attention instead."
            )

    def _attend(
        self, streams: list[tuple[ParallelAttention, Call]], mask: Mask | None
    ) -> list[Tensor]:
        like, (first, second) = streams[0][1].x, (call.queries.over_cp for _, call in streams)
        both = TokenLayout(TokenAxes(self.token_axes.cp, ALONE), joined(first, second))
        scores = Scores(like.shape[1], self.image.num_attention_heads, both.length, both.length)
        mask = mask_in_rank_order(mask, scores, first, second)
        inputs = [build_input(layer, call) for layer, call in streams]
        outputs = [build_output(layer, call) for layer, call in streams]
        results = route.run(inputs, build_core(self.image, like, both, both, mask), outputs)
        return [output.finish(out) for output, out in zip(outputs, results, strict=True)]
