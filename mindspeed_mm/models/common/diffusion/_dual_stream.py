"""The block with separate weights for each of two streams, as in MMDiT."""

from __future__ import annotations

from torch import Tensor, nn

from mindspeed_mm.models.common.attention import JointAttention
from mindspeed_mm.models.common.attention.argument_types import Mask, Rope
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    Modulation,
    gated_residual,
    spread,
)
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._feed_forward import feed_forward
from ._float16 import clamp_float16
from ._second_condition import modulation_values, named_conditions


class DualStreamBlock(ParallelLayer):
    """Joint attention, then a feed-forward layer per stream, as in the first blocks of Flux.

    In each stream, both steps compute `x + gate * f(norm(x) * (1 + scale) + shift)`. The layer norm
    has no parameters. The heads, the inner width and the modulation's weights are sharded over the
    TP ranks. In float16, the text's result is clamped to finite values.

    The state dict has these keys:

    - `modulation.linear`, `text_modulation.linear`: a `weight` of `[6 dim, condition_dim]` and a
      `bias`. The rows give the shift, scale and gate of attention, then those of the feed-forward
      layer.
    - `attn.image.*` and `attn.text.*`: `proj_q`, `proj_k`, `proj_v`, `proj_out`, and with a QK norm
      `q_norm` and `k_norm`, as in `ParallelAttention`.
    - `mlp.*` and `text_mlp.*`: `net.0.proj` and `net.2`, as in `FeedForward`.

    Args:
        dim: the width of the tokens, `d`.
        num_heads: the number of attention heads, `h`. The head size `e` is `dim / num_heads`.
        inner_dim: the width inside the feed-forward layer.
        condition_dim: the width of the condition. None means `dim`.
        qk_norm: None, "rmsnorm" or "layernorm", on the queries and keys of each head.
        norm_eps: the epsilon of all norms.
        activation_fn: as for `FeedForward`.
        bias: whether attention and the feed-forward layers have biases. The modulation always has.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        dropout: the dropout rate on the outputs of attention, and inside the feed-forward layers.
        text_first: whether the mask lists the text before the image.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        inner_dim: int,
        *,
        condition_dim: int | None = None,
        qk_norm: str | None = "rmsnorm",
        norm_eps: float = 1e-6,
        activation_fn: str = "gelu-approximate",
        bias: bool = True,
        rope: Rope | None = None,
        dropout: float = 0.0,
        text_first: bool = True,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        options, mlp = self.layer_options, (dim, inner_dim, activation_fn, bias, dropout)
        self.modulation = Modulation(condition_dim or dim, dim, 6, **options)
        self.text_modulation = Modulation(condition_dim or dim, dim, 6, **options)
        self.norm = AdaptiveLayerNorm(dim, norm_eps, parallel=self.parallel)  # has no parameters
        self.attn = JointAttention(
            dim,
            num_heads,
            bias=bias,
            qk_norm=qk_norm,
            norm_eps=norm_eps,
            rope=rope,
            dropout=dropout,
            text_first=text_first,
            **options,
        )
        self.mlp, self.text_mlp = feed_forward(*mlp, options), feed_forward(*mlp, options)

    @raises_on_all_ranks(block_checks)
    def forward(
        self,
        image: Tensor,
        text: Tensor,
        condition: Tensor,
        rotary_pos_emb: Tensor | None = None,
        text_rotary_pos_emb: Tensor | None = None,
        *,
        text_condition: Tensor | None = None,
        second_condition: tuple[Tensor, Tensor] | None = None,
        mask: Mask | None = None,
        partition: Partition | None = None,
        text_partition: Partition | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Update this rank's image and text tokens. All ranks of the replica must call it.

        Args:
            image: `[s/(cp tp), b, dim]`, this rank's image tokens.
            text: `[t/(cp tp), b, dim]`, this rank's text tokens.
            condition: `[b, condition_dim]` and replicated, or `[s/(cp tp), b, condition_dim]` and
                sharded like `image`. The block applies SiLU to it.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`. It rotates the image tokens.
            text_rotary_pos_emb: the same for the text. Without it, the text is not rotated.
            text_condition: the text's condition. None means `condition`, which must then be per
                sample.
            second_condition: another `[b, condition_dim]`, and a boolean `[s/(cp tp), b or 1, 1]`
                that is True for the image tokens that take it instead, such as those of a clean
                frame. This spares the matmul of a condition per token.
            mask: `[b, n]`, `[b, n, n]` or `[b, h, n, n]` with `n = t + s`, replicated. It covers
                the full text and then the full image, or the reverse without `text_first`. True
                hides a key. Floats are added to the scores. Or torch's `BlockMask`.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            text_partition: the same for the text.

        Returns:
            The new image tokens, shaped and sharded like `image`.
            The new text tokens, shaped and sharded like `text`.
        """
        if text_condition is None and condition.dim() == 3:
            raise ValueError("A condition per image token needs a text_condition for the text.")
        text_condition = condition if text_condition is None else text_condition
        for_text = {} if text_condition is condition else {"text_condition": text_condition}
        for_image = named_conditions(condition, second_condition)
        images = Tokens("image", image, partition, rotary_pos_emb, for_image)
        texts = Tokens("text", text, text_partition, text_rotary_pos_emb, for_text)
        partition, text_partition = partitions_of(self, [images, texts], mask=mask)
        dim = self.sequence_dim
        values = modulation_values(self.modulation, condition, second_condition, partition, dim)
        text_values = spread(self.text_modulation(text_condition, partition=text_partition), dim)
        update, text_update = self.attn(
            self.norm(image, *values[:2]),
            self.norm(text, *text_values[:2]),
            mask,
            rotary_pos_emb,
            text_rotary_pos_emb,
            partition=partition,
            text_partition=text_partition,
        )
        image = self._finish(image, update, values, self.mlp, partition)
        text = self._finish(text, text_update, text_values, self.text_mlp, text_partition)
        return image, clamp_float16(text)

    def _finish(
        self,
        x: Tensor,
        update: Tensor,
        values: tuple[Tensor, ...],
        mlp: nn.Module,
        partition: Partition,
    ) -> Tensor:
        attention_gate, shift, scale, gate = values[2:]
        x = gated_residual(x, update, attention_gate)
        return gated_residual(x, mlp(self.norm(x, shift, scale), partition=partition), gate)
