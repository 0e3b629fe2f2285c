"""From logits to tokens.

A sample is the argmax of the scores plus Gumbel noise, and the noise is a function of the request's
seed and the token's position. So the token depends on nothing else in the batch, and a draft is
checked by comparing it with that token: speculation cannot change a result.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._settings import Settings


class Context(NamedTuple):
    """What the choice of one token depends on, beside the logits."""

    settings: Settings
    tokens: list[int]  # all that precede it
    prompt_length: int


class Choices(NamedTuple):
    tokens: Tensor  # [n]
    scores: list[Tensor]  # n of [vocabulary]


def choose(logits: Tensor, contexts: Sequence[Context]) -> Choices:
    """Choose a token for each row of [n, vocabulary]."""
    rows = logits.unbind()
    scores = [scores_of(row, context) for row, context in zip(rows, contexts, strict=True)]
    noisy = [_with_noise(row, context) for row, context in zip(scores, contexts, strict=True)]
    untouched = all(new is old for new, old in zip(noisy, rows, strict=True))
    return Choices((logits if untouched else torch.stack(noisy)).max(-1).indices, scores)


def scores_of(logits: Tensor, context: Context) -> Tensor:
    """Apply a request's settings to [vocabulary] logits, in transformers' order."""
    settings, device = context.settings, logits.device
    scores = _add(logits, _biases(context))
    if (penalty := settings.repetition_penalty) != 1:
        seen = torch.tensor(list(set(context.tokens)), device=device)
        old = scores[seen]
        scores = scores.index_put((seen,), torch.where(old < 0, old * penalty, old / penalty))
    if settings.presence_penalty or settings.frequency_penalty:
        once, each = settings.presence_penalty, settings.frequency_penalty
        counts = Counter(context.tokens[context.prompt_length :])
        scores = _add(scores, {token: -once - each * count for token, count in counts.items()})
    if settings.seed is None:
        return scores
    if settings.temperature < 1e-6:  # the division could overflow
        scores = scores - scores.max()
    return _filtered(scores / settings.temperature, settings)


def _add(scores: Tensor, terms: dict[int, float]) -> Tensor:
    if not terms:
        return scores
    tokens = torch.tensor(list(terms), device=scores.device)
    return scores.index_add(0, tokens, torch.tensor(list(terms.values())).to(scores))


def _biases(context: Context) -> dict[int, float]:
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


def _filtered(scores: Tensor, settings: Settings) -> Tensor:
    """Hide what top-k, top-p and min-p leave out. Each comes down to a lowest score."""
    if settings.top_k or settings.top_p < 1:
        best = scores.topk(min(settings.top_k or len(scores), len(scores))).values
        kept = best[-1]
        if settings.top_p < 1:
            too_few = (best.softmax(0).cumsum(0)[:-1] < settings.top_p).sum()
            kept = best.gather(0, too_few[None])
        scores = scores.masked_fill(scores < kept, -math.inf)
    if settings.min_p:
        scores = scores.masked_fill(scores < scores.max() + math.log(settings.min_p), -math.inf)
    return scores


def _with_noise(scores: Tensor, context: Context) -> Tensor:
    if context.settings.seed is None:
        return scores
    position = len(context.tokens) - context.prompt_length
    digest = hashlib.blake2b(f"{context.settings.seed} {position}".encode(), digest_size=7).digest()
    generator = torch.Generator(scores.device).manual_seed(int.from_bytes(digest, "little"))
    uniform = torch.rand(
        len(scores), generator=generator, dtype=torch.float32, device=scores.device
    )
    # The noise is large where `uniform` is near 0, which is where floats are dense.
    return scores - uniform.clamp_(min=2**-25).neg_().log1p_().neg_().log_()
