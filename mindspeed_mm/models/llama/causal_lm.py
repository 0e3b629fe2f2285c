"""The base of the language models that read text alone. Internal."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from mindspeed_mm.models import entry_point
from mindspeed_mm.parallel import ParallelContext

from ._decoder import LlamaDecoder
from .config import DecoderConfig
from .generator import TextGenerator
from .predictions import Prediction


class CausalLM(TextGenerator):
    """A decoder with its head. A family narrows the type of the config."""

    config: DecoderConfig
    _decoder_class: ClassVar[type[LlamaDecoder]] = LlamaDecoder

    def __init__(self, config: DecoderConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.model = self._decoder_class(config, parallel=self.parallel)
        self.lm_head = self.model.build_head(tied=config.tie_word_embeddings)

    @property
    def decoder(self) -> LlamaDecoder:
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
        output_router_logits: bool | None = None,
    ) -> Prediction:
        """Return the `loss` if there are `labels`, else the `logits`, [b, s, vocabulary].

        All tensors are replicated on the ranks of a replica.

        Args:
            input_ids: [b, s].
            attention_mask: [b, s] with 0 on padding, or a 4-D mask that hides further keys.
            position_ids: [b, s]. Where they restart, a new packed document begins.
            inputs_embeds: [b, s, d], instead of `input_ids`.
            labels: [b, s], not shifted. -100 does not count.
            logits_to_keep: how many last tokens get logits, or their indices. 0 means all.
            num_items_in_batch: what the summed loss is divided by, instead of the number of labels.
            return_log_probs: whether to return those of the labels, as `token_log_probs` does.
            output_router_logits: for a model with experts, whether to return the router's loss as
                `aux_loss`, and to add it to `loss`. None takes the config's setting.
        """
        tokens = self.checked_tokens(input_ids, inputs_embeds, attention_mask, position_ids, labels)
        wanted = logits_to_keep, num_items_in_batch, return_log_probs
        text = tokens, attention_mask, position_ids, labels
        return self.predict(*text, *wanted, output_router_logits=output_router_logits)
