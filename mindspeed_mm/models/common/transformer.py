"""The pre-norm layer of encoders and decoders: ViT, SigLIP, Llama, Qwen and their kin."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from .attention import ParallelAttention
from .attention.argument_types import CumulativeLengths, KeyValueCache, Rope
from .attention.call import attention_checks
from .dropout import Dropout
from .ffn import FeedForward
from .normalize import normalize

__all__ = ["TransformerLayer"]


class TransformerLayer(ParallelLayer):
    """`x + attn(norm1(x))`, then `x + mlp(norm2(x))`.

    Args:
        inner_dim: the feed-forward's width.
        norm_type: "layernorm" or "rmsnorm", also for the QK norm.
        activation_fn: as for `FeedForward`.
        attention_bias: whether queries, keys and values have a bias.
        out_bias: whether attention's output has one; as `attention_bias` if None.
        head_dim: `dim // num_heads` if None.
        fused_qkv: whether attention has one `proj_qkv`.
        qk_norm: whether each head's queries and keys are normalised.
        dropout: the rate on the results of attention and of the feed-forward.
        sequence_dim: 0 for [s, b, d], or 1 for [b, s, d].

    The others are those of `ParallelAttention` and `FeedForward`.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        inner_dim: int,
        *,
        norm_type: str = "layernorm",
        norm_eps: float = 1e-6,
        activation_fn: str = "gelu",
        attention_bias: bool = True,
        out_bias: bool | None = None,
        mlp_bias: bool = True,
        head_dim: int | None = None,
        num_key_value_heads: int | None = None,
        fused_qkv: bool = False,
        qk_norm: bool = False,
        causal: bool = False,
        sliding_window: int | None = None,
        rope: Rope | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        tile_tokens: int | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if sequence_dim not in (0, 1):
            raise ValueError(f"sequence_dim={sequence_dim} must be 0 or 1.")
        if norm_type not in ("layernorm", "rmsnorm"):
            raise ValueError(f"norm_type={norm_type!r} must be 'layernorm' or 'rmsnorm'.")
        self.norm1 = normalize(dim, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        self.attn = ParallelAttention(
            dim,
            None,
            num_heads,
            dim if head_dim is None else num_heads * head_dim,
            proj_q_bias=attention_bias,
            proj_k_bias=attention_bias,
            proj_v_bias=attention_bias,
            proj_out_bias=attention_bias if out_bias is None else out_bias,
            dropout=dropout,
            use_qk_norm=qk_norm,
            norm_type=norm_type,
            norm_eps=norm_eps,
            is_qkv_concat=fused_qkv,
            rope=rope,
            num_key_value_heads=num_key_value_heads,
            causal=causal,
            sliding_window=sliding_window,
            attention_dropout=attention_dropout,
            parallel=self.parallel,
            sequence_parallel=self.sequence_parallel,
        )
        self.norm2 = normalize(dim, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        self.mlp = FeedForward(
            dim,
            activation_fn=activation_fn,
            inner_dim=inner_dim,
            bias=mlp_bias,
            tile_tokens=tile_tokens,
            **self.layer_options,
        )
        self.dropout = Dropout(dropout, **self.layer_options) if dropout else None

    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        rotary_pos_emb: Tensor | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Transform this rank's tokens. The other arguments are those of `ParallelAttention`."""
        x = x + self.attn(
            self.norm1(x),
            mask=mask,
            input_layout="bsh" if self.sequence_dim else "sbh",
            rotary_pos_emb=rotary_pos_emb,
            cu_seqlens=cu_seqlens,
            cache=cache,
            partition=partition,
        )
        update = self.mlp(self.norm2(x), partition=partition)
        return x + (update if self.dropout is None else self.dropout(update, partition=partition))
