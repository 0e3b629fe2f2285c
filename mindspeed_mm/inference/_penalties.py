"""Apply the settings that change the scores of single tokens, such as penalties."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._settings import Settings


class TokenContext(NamedTuple):
    """What the choice of one token depends on, apart from the logits."""

    settings: Settings
    tokens: list[int]  # all that precede it
    prompt_length: int


class Penalties(NamedTuple):
    """The penalties of a batch, as indices into its flattened logits with a number for each."""

    biased: Tensor
    biases: Tensor
    repeated: Tensor
    factors: Tensor
    counted: Tensor
    discounts: Tensor

    @classmethod
    def of(cls, contexts: Sequence[TokenContext], vocab_size: int, dtype: torch.dtype) -> Penalties:
        """Work them out on the host."""

        def flattened(terms: list[dict[int, float]]) -> tuple[Tensor, Tensor]:
            values = [value for row in terms for value in row.values()]
            return _flat_indices(terms, vocab_size), torch.tensor(values, dtype=dtype, device="cpu")

        factors = [context.settings.repetition_penalty for context in contexts]
        # A factor of 1 changes nothing, so one token can stand for all.
        seen = [set(c.tokens) if f != 1 else {0} for c, f in zip(contexts, factors, strict=True)]
        return cls(
            *flattened([_biases(context) for context in contexts]),
            _flat_indices(seen, vocab_size),
            torch.from_numpy(np.repeat(np.array(factors, float), list(map(len, seen)))).to(dtype),
            *flattened([_discounts(context) for context in contexts]),
        )

    def apply(self, logits: Tensor) -> Tensor:
        """Return new scores for [n, vocabulary] logits, in transformers' order."""
        scores = logits.clone(memory_format=torch.contiguous_format).view(-1)
        if len(self.biased):
            scores.scatter_add_(0, self.biased, self.biases)
        old = scores.gather(0, self.repeated)
        new = torch.where(old < 0, old * self.factors, old / self.factors)
        scores.scatter_(0, self.repeated, new)
        if len(self.counted):
            scores.scatter_add_(0, self.counted, self.discounts)
        return scores.view(logits.shape)


def has_penalties(context: TokenContext) -> bool:
    settings, tokens, prompt_length = context
    return bool(
        settings.biases
        or settings.no_repeat_ngram_size
        or len(tokens) - prompt_length < settings.min_new_tokens
        or settings.repetition_penalty != 1
        or settings.presence_penalty
        or settings.frequency_penalty
    )


def _flat_indices(rows: Sequence[Collection[int]], vocab_size: int) -> Tensor:
    starts = np.repeat(np.arange(len(rows)) * vocab_size, list(map(len, rows)))
    return torch.from_numpy(starts + np.fromiter(chain.from_iterable(rows), np.int64))


def _biases(context: TokenContext) -> dict[int, float]:
    settings, tokens, prompt_length = context
    terms: dict[int, float] = defaultdict(float)
    for (*lead, token), bias in settings.biases:
        if not lead or tokens[-len(lead) :] == lead:
            terms[token] += bias
    if size := settings.no_repeat_ngram_size:
        lead = tokens[len(tokens) - size + 1 :]
        for end in range(size - 1, len(tokens)):
            if tokens[end - size + 1 : end] == lead:
                terms[tokens[end]] = -math.inf
    if len(tokens) - prompt_length < settings.min_new_tokens:
        terms.update(dict.fromkeys(settings.eos_token_ids, -math.inf))
    return terms


def _discounts(context: TokenContext) -> dict[int, float]:
    once, each = context.settings.presence_penalty, context.settings.frequency_penalty
    counts = Counter(context.tokens[context.prompt_length :] if once or each else ())
    return {token: -once - each * count for token, count in counts.items()}
