"""The pre-norm transformer layer, for encoders as well as decoders."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from .attention import ParallelAttention
from .attention.argument_types import CumulativeLengths, KeyValueCache, Mask, Rope
from .attention.call import attention_checks
from .attention.options import layout_name
from .delta_net import GatedDeltaNet
from .dropout import Dropout
from .ffn import FeedForward
from .moe import MixtureOfExperts
from .normalize import normalize

__all__ = ["TransformerLayer"]

_NORM_TYPES = ("layernorm", "rmsnorm", "zero_centered_rmsnorm")


class TransformerLayer(ParallelLayer):
    """A pre-norm layer: `x + attn(norm1(x))`, then `x + mlp(norm2(x))`.

    The defaults give the layer of ViT. For Llama, pass `norm_type="rmsnorm"`,
    `activation_fn="swiglu"`, `causal=True`, a `rope`, and no biases. The heads and the inner width
    are sharded over the TP ranks.

    The state dict has these keys:

    - `norm1.weight`, `norm2.weight`: `[dim]`, replicated. A layer norm also has a `bias`.
    - `attn.proj_q`, `attn.proj_k`, `attn.proj_v` and `attn.proj_out`, as in `ParallelAttention`.
      With `fused_qkv`, `attn.proj_qkv` replaces the first three.
    - `attn.q_norm`, `attn.k_norm`, if `qk_norm` is set.
    - `attn.sinks.weight`, if `learned_sinks` is set.
    - With `delta_net`, `attn` has the keys of `GatedDeltaNet` instead.
    - `mlp.net.0.proj`, `mlp.net.2`: as in `FeedForward`. With `moe`, `mlp` has the keys of
      `MixtureOfExperts` instead.

    Args:
        dim: the width of the tokens.
        num_heads: the number of query heads, `h`, or of a delta net's value heads.
        inner_dim: the width inside the feed-forward layer.
        norm_type: "layernorm", "rmsnorm" or "zero_centered_rmsnorm", for the QK norm too.
        norm_eps: the epsilon of all norms.
        activation_fn: as for `FeedForward`.
        attention_bias: whether the projections of queries, keys and values have a bias.
        out_bias: whether attention's output projection has one. None means `attention_bias`.
        mlp_bias: whether the feed-forward layer has biases.
        head_dim: the head size `e`. None means `dim / num_heads`.
        num_key_value_heads: a divisor of `h`, for grouped-query attention. None means `h`.
        fused_qkv: whether attention has one fused `proj_qkv`.
        qk_norm: whether the queries and keys of each head are normalised.
        causal: whether a token sees no later token.
        sliding_window: a token sees only tokens that are fewer than this many positions away.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        rotary_dim: how many of a head's first features the `rope` rotates. None means all.
        output_gate: whether a learned sigmoid gates each head's result, as in `ParallelAttention`.
        learned_sinks: whether each head has a learned sink, as in `ParallelAttention`.
        dropout: the dropout rate on the outputs of attention and of the feed-forward layer.
        attention_dropout: the dropout rate on the probabilities. Its mask depends on the layout.
        tile_tokens: as for `FeedForward`.
        moe: keywords of `MixtureOfExperts`, such as `{"num_experts": 8, "top_k": 2}`, which then
            takes the place of the feed-forward layer. `inner_dim` is the width of each expert. That
            needs a gated `activation_fn`, `mlp_bias=False` and no tiles.
        delta_net: keywords of `GatedDeltaNet`, such as `{"num_key_heads": 2, "key_head_dim": 8,
            "value_head_dim": 8}`, which then takes the place of attention. That needs
            `causal=True`, `attention_bias=False`, and none of attention's other options.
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
        rotary_dim: int | None = None,
        output_gate: bool = False,
        learned_sinks: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        tile_tokens: int | None = None,
        moe: Mapping[str, Any] | None = None,
        delta_net: Mapping[str, Any] | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if sequence_dim not in (0, 1):
            raise ValueError(f"sequence_dim={sequence_dim} must be 0 or 1.")
        if norm_type not in _NORM_TYPES:
            raise ValueError(f"norm_type={norm_type!r} must be one of {_NORM_TYPES}.")
        if moe is not None and (mlp_bias or tile_tokens is not None):
            raise ValueError(
                f"Experts have no biases and no tiles, but mlp_bias={mlp_bias} and "
                f"tile_tokens={tile_tokens}. Pass mlp_bias=False, and leave out tile_tokens."
            )
        self.norm1 = normalize(dim, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        attention: dict[str, Any] = {
            "rope": rope,
            "rotary_dim": rotary_dim,
            "num_key_value_heads": num_key_value_heads,
            "sliding_window": sliding_window,
            "attention_dropout": attention_dropout,
            "output_gate": output_gate,
            "learned_sinks": learned_sinks,
        }
        shared: dict[str, Any] = {
            "norm_eps": norm_eps,
            "parallel": self.parallel,
            "sequence_parallel": self.sequence_parallel,
        }
        self.attn: ParallelAttention | GatedDeltaNet
        if delta_net is None:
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
                is_qkv_concat=fused_qkv,
                causal=causal,
                **attention,
                **shared,
            )
        else:
            _check_for_delta_net(
                causal,
                attention_bias=attention_bias,
                out_bias=out_bias,
                head_dim=head_dim,
                fused_qkv=fused_qkv,
                qk_norm=qk_norm,
                **attention,
            )
            self.attn = GatedDeltaNet(dim, num_value_heads=num_heads, **delta_net, **shared)
        self._is_recurrent = delta_net is not None
        self.norm2 = normalize(dim, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        options: dict[str, Any] = self.layer_options | {
            "inner_dim": inner_dim,
            "activation_fn": activation_fn,
        }
        self.mlp = (
            FeedForward(dim, bias=mlp_bias, tile_tokens=tile_tokens, **options)
            if moe is None
            else MixtureOfExperts(dim, **moe, **options)
        )
        self.dropout = Dropout(dropout, **self.layer_options) if dropout else None

    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        x: Tensor,
        mask: Mask | None = None,
        rotary_pos_emb: Tensor | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        partition: Partition | None = None,
        **for_experts: Any,
    ) -> Any:
        """Transform this rank's tokens. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            mask: `[b, s]`, `[b, s, s]` or `[b, h, s, s]`, for the full sequence and replicated.
                True hides a key. Floats are added to the scores. Or torch's `BlockMask` for the
                full sequence. A delta net takes only `[b, s]` booleans, True on padding.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`. A delta net reads no positions, but
                takes the table so that all layers of a stack are called alike.
            cu_seqlens: the borders of packed documents in the full sequence, such as
                `[0, 7, 8, 12]`. A token attends only within its document.
            cache: the KV cache of the inference engine, as for `ParallelAttention`.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.
            **for_experts: `padding` and `return_statistics`, if the layer has a `MixtureOfExperts`.

        Returns:
            `[s/(cp tp), b, dim]`, sharded like `x`. With `return_statistics`, the pair of that and
            the router's statistics.
        """
        if for_experts and isinstance(self.mlp, FeedForward):
            raise TypeError(
                f"This layer has no experts, and no other use for {[*for_experts]}. Check the "
                "spelling, or build it with moe=."
            )
        call: dict[str, Any] = {
            "mask": mask,
            "input_layout": layout_name(self.sequence_dim),
            "cu_seqlens": cu_seqlens,
            "cache": cache,
            "partition": partition,
        }
        if self._is_recurrent:
            x = x + self._dropped(self.attn(self.norm1(x), **call), partition)
        else:  # attention has a dropout of its own
            x = x + self.attn(self.norm1(x), rotary_pos_emb=rotary_pos_emb, **call)
        result = self.mlp(self.norm2(x), partition=partition, **for_experts)
        update, *statistics = result if for_experts.get("return_statistics") else (result,)
        x = x + self._dropped(update, partition)
        return (x, *statistics) if statistics else x

    def _dropped(self, update: Tensor, partition: Partition | None) -> Tensor:
        return update if self.dropout is None else self.dropout(update, partition=partition)


def _check_for_delta_net(causal: bool, **of_attention: Any) -> None:
    if not causal:
        raise ValueError("A delta net sees only earlier tokens. Pass causal=True with delta_net.")
    if given := [f"{name}={value}" for name, value in of_attention.items() if value]:
        raise ValueError(
            f"With delta_net the layer has no attention, and so no use for {', '.join(given)}. "
            "Pass attention_bias=False, and leave out attention's other options."
        )
