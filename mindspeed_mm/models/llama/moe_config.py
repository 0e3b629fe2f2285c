"""The configs of decoders whose feed-forward layers are mixtures of experts. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class MoeConfig(DecoderConfig):
    """Qwen's options for experts. A family adds `feed_forward_options` to its `layer_options`."""

    num_experts: int = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] | None = None
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    # Some released configs state these, although transformers builds nothing else.
    only: ClassVar = DecoderConfig.only | {
        "qkv_bias": (False,),
        "shared_expert_intermediate_size": (0,),
        "use_qk_norm": (True,),
    }

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        count = values.pop("num_local_experts", None)  # as transformers 5 writes it
        if count is not None and values.setdefault("num_experts", count) != count:
            raise ValueError(
                f"num_experts={values['num_experts']} contradicts its other spelling, "
                f"num_local_experts={count}. Give both the same value, or set the latter to None."
            )
        return values

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder_sparse_step < 1:
            raise ValueError("decoder_sparse_step is 0. Give 1 for experts in every layer.")
        if self.num_experts and not 1 <= self.num_experts_per_tok <= self.num_experts:
            raise ValueError(
                f"num_experts_per_tok={self.num_experts_per_tok} must be from 1 to "
                f"num_experts={self.num_experts}."
            )

    def is_sparse(self, index: int) -> bool:
        """Whether this layer has experts."""
        is_due = (index + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and is_due and index not in (self.mlp_only_layers or ())

    def feed_forward_options(self, index: int) -> dict[str, Any]:
        """Return the keywords that give a `TransformerLayer` its experts, if it has any."""
        if not self.is_sparse(index):
            return {}
        counts = {"num_experts": self.num_experts, "top_k": self.num_experts_per_tok}
        moe = counts | {"normalize": self.norm_topk_prob}
        return {"inner_dim": self.moe_intermediate_size, "moe": moe}

    def _options_of_layers(self, indices: Sequence[int]) -> dict[str, Any]:
        dense = tuple(new for new, old in enumerate(indices) if not self.is_sparse(old))
        return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(MoeConfig):
    """The options of transformers' `Qwen3MoeConfig`, with its defaults."""

    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096

    unused: ClassVar = (*DecoderConfig.unused, "max_window_layers")  # all layers slide, or none

    def layer_options(self, index: int) -> dict[str, Any]:
        window = self.sliding_window if self.use_sliding_window else None
        options = {"attention_bias": self.attention_bias, "mlp_bias": False, "qk_norm": True}
        return options | {"sliding_window": window} | self.feed_forward_options(index)
