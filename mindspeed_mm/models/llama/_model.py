"""Llama, Qwen2 and Qwen3: one model, three configs."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.models.entry import entry_point
from mindspeed_mm.parallel import ParallelContext

from ._decoder import Decoder
from .config import DecoderConfig, LlamaConfig, Qwen2Config, Qwen3Config
from .generator import Prediction, TextGenerator


class _CausalLM(TextGenerator):
    config: DecoderConfig

    def __init__(self, config: DecoderConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.model = Decoder(config, parallel=self.parallel)
        self.lm_head = self.model.build_head(tied=config.tie_word_embeddings)

    @property
    def decoder(self) -> Decoder:
        return self.model

    @entry_point
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: float | Tensor | None = None,
        return_log_probs: bool = False,
    ) -> Prediction:
        """Take the tensors of transformers, whole. Return the loss with `labels`, else logits."""
        tokens = self.checked_tokens(input_ids, inputs_embeds, attention_mask, position_ids, labels)
        wanted = logits_to_keep, num_items_in_batch, return_log_probs
        return self.predict(tokens, attention_mask, position_ids, labels, *wanted)


class LlamaForCausalLM(_CausalLM):
    """Llama 1 to 3, SmolLM and others of that shape."""

    config: LlamaConfig


class Qwen2ForCausalLM(_CausalLM):
    """Qwen2 and Qwen2.5: biased queries, keys and values, and optional sliding windows."""

    config: Qwen2Config


class Qwen3ForCausalLM(_CausalLM):
    """Qwen3: normalised queries and keys, and a head size of its own."""

    config: Qwen3Config
