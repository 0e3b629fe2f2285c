"""The stack of causal layers, which generation shares with training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor

from mindspeed_mm.models import Blocks
from mindspeed_mm.models.common.attention.argument_types import CumulativeLengths, KeyValueCache
from mindspeed_mm.models.common.normalize import normalize
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding, VocabParallelHead
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

from .config import GATED, DecoderConfig
from .experts import has_experts


class LlamaDecoder(ParallelLayer):
    """The embedding, layers and last norm of Llama and its kin. Tokens are on dim 0.

    Args:
        config: a `LlamaConfig`, or the text config of one of Qwen's models.
        parallel: the context to bind; the current one if None.
    """

    file_names: ClassVar = {
        "norm1": "input_layernorm",
        "attn": "self_attn",
        "attn.proj_qkv": "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj",
        "attn.proj_out": "self_attn.o_proj",
        "norm2": "post_attention_layernorm",
        "mlp.net.0.proj": "mlp.up_proj + mlp.gate_proj",
        "mlp.net.2": "mlp.down_proj",
        "mlp.router": "mlp.gate",
        "mlp.experts.gate_up_proj": (
            "mlp.experts.*.gate_proj.weight + mlp.experts.*.up_proj.weight",
            "mlp.experts.gate_up_proj",
        ),
        "mlp.experts.down_proj": ("mlp.experts.*.down_proj.weight", "mlp.experts.down_proj"),
    }

    def __init__(self, config: DecoderConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.config, self.rope = config, config.build_rope()
        self.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, config.pad_token_id, **self.layer_options
        )
        self.layers = Blocks(self._build_layer(index) for index in range(config.num_hidden_layers))
        self.norm = normalize(
            config.hidden_size,
            eps=config.rms_norm_eps,
            norm_type=config.norm_type,
            parallel=self.parallel,
        )

    def _build_layer(self, index: int) -> TransformerLayer:
        config, own = self.config, self.config.layer_options(index)
        usual: dict[str, Any] = {"inner_dim": config.intermediate_size}
        if "delta_net" not in own:
            usual |= {
                "num_heads": config.num_attention_heads,
                "num_key_value_heads": config.num_key_value_heads,
                "head_dim": self.rope.head_dim,
                "fused_qkv": True,
                "rope": self.rope,
                "attention_dropout": config.attention_dropout,
            }
        return TransformerLayer(
            config.hidden_size,
            norm_type=config.norm_type,
            norm_eps=config.rms_norm_eps,
            activation_fn=GATED[config.hidden_act],
            causal=True,
            **(usual | own),
            **self.layer_options,
        )

    def build_head(self, tied: bool) -> VocabParallelHead:
        """Return a new output layer that fits this decoder."""
        shape = self.config.hidden_size, self.config.vocab_size
        embedding = self.embed_tokens if tied else None
        return VocabParallelHead(*shape, tied_to=embedding, **self.layer_options)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor | None = None,
        *,
        cu_seqlens: CumulativeLengths | None = None,
        cache: KeyValueCache | None = None,
        partition: Partition,
        additions: Iterable[Tensor] = (),
        padding: Tensor | None = None,
        return_statistics: bool = False,
    ) -> Any:
        """Map replicated inputs to this rank's tokens under `partition`, [s/(cp tp), b, d].

        Args:
            tokens: ids, [s, b], or embeddings, [s, b, d].
            positions: [s, b], or for M-RoPE [s, b, 3]. Their batch size may be 1.
            additions: [s, b, d] each. The k-th is added to the output of layer k, and is not taken
                from the iterable before then.
            padding: [s, b], True for tokens that the routers do not count.
            return_statistics: whether to return a pair, with the sum of all routers' statistics for
                `load_balancing_loss`.
        """
        split = self.parallel.split_sequence
        if tokens.dim() == 2:
            x = self.embed_tokens(tokens, partition=partition)
        else:
            x = split(tokens, 0, partition=partition).contiguous()
        table = self.rope.table(split(positions, 0, "cp", partition=partition), x.dtype)
        pending = iter(additions)
        common = {"cu_seqlens": cu_seqlens, "cache": cache, "partition": partition}
        own_padding = None if padding is None else split(padding, 0, partition=partition)
        statistics = []
        for index, layer in enumerate(self.layers.calls()):
            if return_statistics and has_experts(self.layers[index]):
                x, own = layer(
                    x, mask, table, padding=own_padding, return_statistics=True, **common
                )
                statistics.append(own)
            else:
                x = layer(x, mask, table, **common)
            if (addition := next(pending, None)) is not None:
                x = x + split(addition, 0, partition=partition)
        return (self.norm(x), sum(statistics)) if return_statistics else self.norm(x)
