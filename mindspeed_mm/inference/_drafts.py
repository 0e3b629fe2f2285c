"""Guesses at a request's next tokens, which the model then checks in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F

from ._generation import Generation
from ._ranks import Ranks
from ._runner import ModelRunner
from ._sampling import choose
from ._scheduler import Chunk
from ._sequence import SequenceInput

_LONGEST_MATCH = 8


def look_up(tokens: Sequence[int], most: int) -> list[int]:
    """Return what followed the longest earlier occurrence of the last tokens.

    A short match is often chance, and a wrong guess costs time, so it gets a short proposal.
    """
    ids = np.array(tokens)
    ends, matched = np.arange(len(ids) - 1), 0
    while matched < min(_LONGEST_MATCH, len(ids) - 1):
        longer = ends[(ends >= matched) & (ids[ends - matched] == ids[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    count = most if matched == _LONGEST_MATCH else min(most, 2 * matched)
    # A match near the end is a loop, which goes round again.
    return np.resize(ids[ends[-1] + 1 :], count).tolist() if count else []


class DraftModel:
    """A smaller model whose cache has the same blocks as the target's, and the same tokens."""

    def __init__(self, runner: ModelRunner, target: ModelRunner, ranks: Ranks) -> None:
        self._runner, self._target, self._ranks = runner, target, ranks

    def propose(
        self, chunks: Sequence[Chunk], generations: Sequence[Generation], counts: Sequence[int]
    ) -> list[list[int]]:
        """Read a step's chunks, and continue each by its count of tokens."""
        drafts: list[list[int]] = [[] for _ in chunks]
        feeds = []
        for (sequence, start, stop), count in zip(chunks, counts, strict=True):
            start -= sequence.draft_lag
            wanted = [stop - 1] if count else []
            feeds.append(
                SequenceInput(sequence, start, self._known(sequence.tokens[start:stop]), wanted)
            )
        while feeds:
            logits = self._runner.run(feeds)
            active = [i for i, count in enumerate(counts) if len(drafts[i]) < count]
            if not active:
                break
            # Models of one family may pad their vocabulary differently.
            if missing := self._target.vocab_size - logits.shape[1]:
                logits = F.pad(logits, (0, missing), value=-math.inf)
            tokens = choose(logits, [generations[i].context(drafts[i]) for i in active]).tokens
            tokens = tokens.to(self._target.device)
            self._ranks.take_from_first(tokens)
            feeds = []
            for i, token in zip(active, tokens.tolist(), strict=True):
                position = chunks[i].stop + len(drafts[i])
                drafts[i].append(token)
                if len(drafts[i]) < counts[i]:
                    feeds.append(SequenceInput(chunks[i].sequence, position, [token], [position]))
        return drafts

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._runner.vocab_size - 1) for token in tokens]
