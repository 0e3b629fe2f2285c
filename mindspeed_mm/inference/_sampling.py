"""From logits to tokens, for a whole batch at once.

A sample is the argmax of the scores plus Gumbel noise, and the noise is a function of the request's
seed and the token's position. So the token depends on nothing else in the batch, and a draft is
checked by comparing it with that token: speculation cannot change a result.

Settings reach the device as columns with a value for each row, neutral where a request has none.
Only the draw of the noise is a kernel for each request.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.transfer import to_device

from ._penalties import Penalties, TokenContext, has_penalties
from ._settings import Settings


class Choices(NamedTuple):
    tokens: Tensor  # [n]
    scores: Tensor  # [n, vocabulary]


def choose(logits: Tensor, contexts: Sequence[TokenContext]) -> Choices:
    """Choose a token for each row of [n, vocabulary]. Nothing waits for the device."""
    # Every row of a batch is sorted as far as the most demanding one. That saves a device
    # launches, but a CPU would pay for it, and takes like rows together instead.
    groups = _like_rows(contexts, logits.shape[1]) if logits.is_cpu else []
    if len(groups) <= 1:
        return choose_together(logits, contexts)
    choices = Choices(logits.new_empty(len(logits), dtype=torch.long), torch.empty_like(logits))
    for rows in groups:
        own = choose_together(logits[rows], [contexts[row] for row in rows])
        choices.tokens[rows], choices.scores[rows] = own
    return choices


def choose_together(logits: Tensor, contexts: Sequence[TokenContext]) -> Choices:
    """As `choose`, with the same operators for all rows."""
    vocab_size, settings = logits.shape[1], [context.settings for context in contexts]
    samples = any(each.seed is not None for each in settings)
    if not samples and not any(map(has_penalties, contexts)):
        return Choices(logits.max(-1).indices, logits)
    penalties = Penalties.of(contexts, vocab_size, logits.dtype)
    columns = _Columns.of(settings, vocab_size, logits.dtype) if samples else ()
    moved = to_device([*penalties, *columns], logits.device)
    scores = Penalties(*moved[: len(penalties)]).apply(logits)
    if not samples:
        return Choices(scores.max(-1).indices, scores)
    columns = _Columns(*moved[len(penalties) :])
    scores.sub_(scores.amax(-1, keepdim=True).masked_fill_(columns.is_cold == 0, 0))
    scores.div_(columns.temperature)
    lowest = _lowest_kept(scores, columns, max(_ranked(each, vocab_size) for each in settings))
    scores.masked_fill_(scores < lowest, -math.inf)
    noisy = torch.addcmul(scores, _negated_noise(scores, contexts), columns.samples, value=-1)
    return Choices(noisy.max(-1).indices, scores)


class _Columns(NamedTuple):
    """The sampling settings of a batch, each [n, 1]."""

    last_rank: Tensor  # of the scores that top-k keeps, counted from 0
    samples: Tensor  # 1, or 0 for a greedy row
    is_cold: Tensor  # whether the division could overflow unless the best score is 0
    temperature: Tensor
    top_p: Tensor
    rank_offset: Tensor  # -inf where neither top-k nor top-p applies, else 0
    log_min_p: Tensor

    @classmethod
    def of(cls, settings: Sequence[Settings], vocab_size: int, dtype: torch.dtype) -> _Columns:
        ranks = [[_ranked(each, vocab_size) - 1] for each in settings]
        numbers = [
            (
                each.seed is not None,
                each.temperature < 1e-6,
                each.temperature,
                each.top_p if each.top_p < 1 else math.inf,  # a rounded sum can reach 1 early
                0 if each.top_k or each.top_p < 1 else -math.inf,
                math.log(each.min_p) if each.min_p else -math.inf,
            )
            for each in settings
        ]
        columns = torch.tensor(numbers, dtype=dtype, device="cpu").split(1, -1)
        return cls(torch.tensor(ranks, device="cpu"), *columns)


def _ranked(settings: Settings, vocab_size: int) -> int:
    """Return how many of the best scores a request's filters need in order."""
    return min(settings.top_k or (vocab_size if settings.top_p < 1 else 1), vocab_size)


def _like_rows(contexts: Sequence[TokenContext], vocab_size: int) -> list[list[int]]:
    groups = defaultdict(list)
    for row, (settings, _, _) in enumerate(contexts):
        groups[settings.seed is None, _ranked(settings, vocab_size)].append(row)
    return list(groups.values())


def _lowest_kept(scores: Tensor, columns: _Columns, ranked: int) -> Tensor:
    """Return the lowest score of each row that top-k, top-p and min-p all keep, [n, 1]."""
    best = scores.topk(ranked).values
    best.masked_fill_(torch.arange(ranked, device=best.device) > columns.last_rank, -math.inf)
    too_few = (best.softmax(-1).cumsum(-1) < columns.top_p).sum(-1, keepdim=True)
    by_rank = best.gather(-1, too_few.minimum(columns.last_rank)) + columns.rank_offset
    return by_rank.maximum(best[:, :1] + columns.log_min_p)


def _negated_noise(scores: Tensor, contexts: Sequence[TokenContext]) -> Tensor:
    """Return minus the Gumbel noise of each row that samples, and finite values for the others."""
    uniform = torch.zeros_like(scores, dtype=torch.float32)
    generator = torch.Generator(scores.device)
    for row, (settings, tokens, prompt_length) in zip(uniform, contexts, strict=True):
        if settings.seed is not None:
            key = f"{settings.seed} {len(tokens) - prompt_length}".encode()
            seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little")
            row.uniform_(generator=generator.manual_seed(seed))
    # The noise is large where `uniform` is near 0, which is where floats are dense.
    return uniform.clamp_(min=2**-25).neg_().log1p_().neg_().log_()
