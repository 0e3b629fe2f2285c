"""The base of every model that predicts the next token. Internal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.models import PretrainedModel, hidden_keys
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.attention.argument_types import KeyValueCache
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.models.common.moe import load_balancing_loss
from mindspeed_mm.models.common.vocabulary import VocabParallelHead
from mindspeed_mm.models.labels import IGNORED

from ._decoder import LlamaDecoder
from ._documents import document_borders
from .experts import router_loss_weight
from .predictions import (
    LogitsOutput,
    LogProbsOutput,
    LossOutput,
    PlainPrediction,
    Prediction,
    with_router_loss,
)


class TextGenerator(PretrainedModel):
    """A `PretrainedModel` that predicts the next token, and so can generate and be served.

    A subclass provides `lm_head` and `decoder`. That is a `LlamaDecoder`, or a module with the same
    `config`, `rope`, `embed_tokens` and `forward`. The subclass's own `forward` passes the result
    of `checked_tokens` to `predict`.
    """

    lm_head: VocabParallelHead
    ignored_keys: ClassVar[tuple[str, ...]] = ("*.rotary_emb.inv_freq",)

    @property
    def decoder(self) -> LlamaDecoder:
        """The stack of layers. A subclass returns its own."""
        raise NotImplementedError

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return the embeddings of ids of any shape, replicated on all ranks."""
        return self.decoder.embed_tokens(ids)

    def decode(
        self,
        embeds: Tensor,
        positions: Tensor,
        cache: KeyValueCache,
        *,
        additions: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """Map packed tokens, [t, d], to their last hidden states, both replicated.

        Args:
            positions: [t], or for M-RoPE also [3, t].
            cache: knows which tokens belong to which sequence, and what came before them.
            additions: [t, d] each, replicated. The k-th is added to the output of layer k.
        """
        partition = self.parallel.partition(len(embeds))
        positions = self._by_token(positions[..., None, :])
        added = _additions_keyword(additions, lambda x: x[:, None])
        x = self.decoder(embeds[:, None], positions, cache=cache, partition=partition, **added)
        return self.parallel.gather_sequence(x, 0, partition=partition)[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Map last hidden states, [..., d], to logits, both replicated."""
        return self.lm_head.logits(hidden)

    def token_log_probs(self, input_ids: Tensor | None = None, **inputs: Any) -> Tensor:
        """Return [b, s - 1]: the log-probability of each next token, in at least float32.

        It takes the keywords of `forward`. The result is replicated, and has a gradient. No
        logits are gathered. With `labels`, it is that of the labels, and 0 where they are -100.
        Without, it is 0 for padding, and for the first token after padding or of a document.
        """
        if inputs.get("output_router_logits"):
            raise ValueError(
                "token_log_probs returns one tensor, without the router's loss. For both, call the "
                "model with labels, return_log_probs=True and output_router_logits=True."
            )
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if inputs.get("labels") is None and isinstance(labels := input_ids, Tensor):
            if isinstance(mask, Tensor) and mask.shape == labels.shape:
                labels = labels.where((mask != 0) & (mask != 0).roll(1, -1), IGNORED)
            if isinstance(positions, Tensor) and positions.shape in (
                labels.shape,
                labels[:1].shape,
            ):
                labels = labels.where(positions != 0, IGNORED)
            inputs["labels"] = labels
        return self(input_ids, **inputs, return_log_probs=True).log_probs

    def checked_tokens(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        labels: Tensor | None,
        **others: tuple[Tensor | None, str],
    ) -> Tensor:
        """Check the text, and `others` as `check_inputs` does. Return the ids or the embeddings."""
        axes = self.decoder.rope.num_axes
        by_axis = f" | {axes} b s | {axes} 1 s | {axes + 1} b s" if axes > 1 else ""
        self.check_inputs(
            input_ids=(input_ids, "b s"),
            inputs_embeds=(inputs_embeds, f"b s {self.decoder.config.hidden_size}"),
            attention_mask=(attention_mask, "b s | b 1 s s | 1 1 s s"),
            position_ids=(position_ids, f"b s | 1 s{by_axis}"),
            labels=(labels, "b s"),
            **others,
        )
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        return tokens

    def depending_on(self, tokens: Tensor, features: Tensor) -> Tensor:
        """Return the embeddings of a text without images, such that backward enters the tower.

        Other replicas may have images, and FSDP waits for this one to run the tower too.
        """
        embeddings = self.embed_tokens(tokens) if tokens.dim() == 2 else tokens
        return embeddings + features[:0].sum().to(embeddings.dtype)

    def predict(
        self,
        tokens: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: float | Tensor | None = None,
        return_log_probs: bool = False,
        *,
        additions: Iterable[Tensor] | None = None,
        output_router_logits: bool | None = None,
    ) -> Prediction:
        """Return the loss if there are `labels`, else the logits. All tensors are replicated.

        `tokens` are ids, [b, s], or embeddings, [b, s, d]. The rest is as in transformers.
        A document starts where `position_ids` restart, unless a 4-D mask says who sees whom.
        Of `additions`, [b, s, d] each, the k-th is added to the output of layer k.
        With `output_router_logits`, which None takes from the decoder's config, the result has the
        router's loss as `aux_loss`, and `loss` includes it. All replicas must then call together.
        """
        batch, length = tokens.shape[:2]
        _check_request(batch * length, labels, logits_to_keep, num_items_in_batch)
        if return_log_probs and (labels is None or num_items_in_batch is not None):
            raise ValueError(
                "Log-probabilities need input_ids or labels, and take no num_items_in_batch."
            )
        weight = router_loss_weight(self.decoder, output_router_logits, return_log_probs)
        mask, borders = self._causal_compatible(hidden_keys(attention_mask)), None
        if position_ids is None:
            position_ids = torch.arange(length, device=tokens.device)[None]
        elif attention_mask is None or attention_mask.dim() == 2:
            axes, has_mask = self.decoder.rope.num_axes, attention_mask is not None
            borders = document_borders(position_ids, axes, batch, has_mask, mask)
        if borders is not None and mask is not None:
            mask = mask.reshape(1, -1)

        def arranged(x: Tensor) -> Tensor:
            """Lay packed rows end to end, so that one list of borders describes them all."""
            if borders is None:
                return x
            return x.expand(-1, batch, *x.shape[2:]).transpose(0, 1).flatten(0, 1)[:, None]

        tokens, positions = arranged(tokens.transpose(0, 1)), arranged(self._by_token(position_ids))
        partition = self.parallel.partition(len(tokens))
        added = _additions_keyword(additions, lambda x: arranged(x.transpose(0, 1)))
        run = partial(self.decoder, tokens, positions, mask, cu_seqlens=borders, **added)
        if weight is None:
            x = run(partition=partition)
        else:
            padding = None if mask is None else _padding(mask, batch).T
            x, statistics = run(partition=partition, padding=padding, return_statistics=True)

        result: PlainPrediction
        if labels is None:
            x = self.parallel.gather_sequence(x, 0, partition=partition)
            x = x.transpose(0, 1).reshape(batch, length, -1)
            keep = logits_to_keep
            kept = slice(-keep, None) if isinstance(keep, int) else keep
            result = LogitsOutput(self.logits(x[:, kept].contiguous()))
        else:
            targets = arranged(F.pad(labels[:, 1:], (0, 1), value=IGNORED).T)
            if return_log_probs:
                by_token = self.lm_head.log_probs(x, targets, partition=partition)
                result = LogProbsOutput(by_token.T.reshape(batch, length)[:, :-1].clone())
            else:
                count = num_items_in_batch
                result = LossOutput(
                    self.lm_head.loss(x, targets, num_items=count, partition=partition)
                )
        if weight is None:
            return result
        aux_loss = load_balancing_loss(statistics, parallel=self.parallel)
        return with_router_loss(result, aux_loss, weight)

    def _by_token(self, position_ids: Tensor) -> Tensor:
        """Turn [b, s] or [axes, b, s] into what the decoder's rope takes."""
        axes = self.decoder.rope.num_axes
        if axes == 1:
            return position_ids.T
        by_axis = position_ids if position_ids.dim() == 3 else position_ids.expand(axes, -1, -1)
        return by_axis[-axes:].permute(2, 1, 0)

    def _causal_compatible(self, mask: Tensor | None) -> Tensor | None:
        """In transformers a 4-D mask replaces causality. Here it can only hide further keys."""
        if mask is None or mask.dim() < 4:
            return mask
        if any(isinstance(each, GatedDeltaNet) for each in self.decoder.modules()):
            raise ValueError(
                "A 4-D attention_mask hides keys from single queries, which the recurrent state of "
                "a delta net cannot do. Pass a 2-D mask for padding, and position_ids that restart "
                "for packed documents."
            )
        if not has_values(mask):
            return mask
        visible = _visible(mask).expand(-1, -1, mask.shape[-1], -1)
        layers = (m for m in self.decoder.modules() if isinstance(m, ParallelAttention))
        window = min(layer.sliding_window or mask.shape[-1] for layer in layers)
        if visible.triu(1).any() or visible.tril(-window).any():
            raise ValueError(
                "The 4-D attention_mask shows a query a later key, or one beyond its sliding "
                "window, which this decoder never attends to. Hide those, or pass a 2-D mask."
            )
        return mask


def _visible(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask > -1e3


def _padding(mask: Tensor, batch: int) -> Tensor:
    """Return [b, s]. Under a 4-D mask, padding is what does not even see itself."""
    if mask.dim() == 2:
        return mask
    return ~_visible(mask[:, 0].diagonal(dim1=1, dim2=2)).expand(batch, -1)


def _additions_keyword(
    additions: Iterable[Tensor] | None, arrange: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """A user's own decoder need not know the keyword, so it is passed only when it is used."""
    return {} if additions is None else {"additions": (arrange(x) for x in additions)}


def _check_request(
    tokens: int, labels: Tensor | None, keep: int | Tensor, num_items: float | Tensor | None
) -> None:
    if tokens < 1:
        raise ValueError("The input has no tokens. Pass at least one.")
    if isinstance(keep, int) and keep < 0:
        raise ValueError(f"logits_to_keep={keep} must be a count of last tokens, or 0 for all.")
    if labels is None and num_items is not None:
        raise ValueError("num_items_in_batch divides the loss, so it needs labels.")
    if labels is not None and not (isinstance(keep, int) and keep == 0):
        raise ValueError("With labels the result is the loss alone. Leave out logits_to_keep.")
