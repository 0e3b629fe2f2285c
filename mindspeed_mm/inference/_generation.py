"""The state of a request while it runs."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._penalties import TokenContext
from ._requests import PreparedRequest, RequestId
from ._results import Completion, FinishReason, Update
from ._sequence import SequenceState
from ._text import TextStream, completes_stop_string


class ChosenToken(NamedTuple):
    """The model's token for one position, and on the host the rows that its request keeps."""

    token: int
    logprob: float
    logits: Tensor | None
    scores: Tensor | None


class Generation:
    def __init__(self, request_id: RequestId, request: PreparedRequest, tokenizer: Any) -> None:
        self.request_id, self.prompt_length = request_id, len(request.token_ids)
        self.sequence = SequenceState(list(request.token_ids), request._images)
        self.request, self.settings = request, request._settings
        self.sequence.reuses_prefix = not self.settings.output_prompt_logits
        self.has_own_settings = True
        self._tokenizer = tokenizer
        self._stream = TextStream(tokenizer, request.token_ids, self.settings.skip_special_tokens)
        self._logprobs: list[float] = []
        self._logits: list[Tensor] = []
        self._scores: list[Tensor] = []
        self._prompt_logits: list[Tensor] = []
        self._drafted = self._accepted = 0
        self._checksum = self._summed = 0

    @property
    def room_for_drafts(self) -> int:
        """A step yields one token more than the drafts that it accepts."""
        left = self.settings.max_new_tokens - len(self._logprobs) - 1
        return min(self.settings.num_draft_tokens, left)

    def checksum(self) -> int:
        """Sum up the request and its progress, but not its seed. Each token is read once."""
        sequence = self.sequence
        if not self._summed:
            settings, images = self.settings, sequence.images and sequence.images.digest
            facts = (
                replace(settings, seed=None),
                settings.seed is None,
                self.prompt_length,
                images,
            )
            self._checksum = zlib.crc32(repr(facts).encode())
        self._checksum = zlib.crc32(array("q", sequence.tokens[self._summed :]), self._checksum)
        self._summed = len(sequence.tokens)
        return zlib.crc32(b"%d" % sequence.computed, self._checksum)

    def context(self, draft: Sequence[int] = ()) -> TokenContext:
        """Return what decides the token that follows the known ones and `draft`."""
        tokens = self.sequence.tokens
        return TokenContext(
            self.settings, [*tokens, *draft] if draft else tokens, self.prompt_length
        )

    def missing_prompt_logits(self, start: int, stop: int) -> range:
        """Return the positions of a chunk whose logits the request still wants."""
        if not self.settings.output_prompt_logits or start > len(self._prompt_logits):
            return range(0)
        return range(len(self._prompt_logits), min(stop, self.prompt_length))

    def keep_prompt_logits(self, logits: Tensor) -> None:
        self._prompt_logits += logits.clone().unbind()

    def extend(self, picks: Sequence[ChosenToken], draft: Sequence[int]) -> Update:
        """Take the model's tokens, for as long as they followed a draft that was right."""
        before, reason = len(self._logprobs), None
        self._drafted += len(draft)
        for pick, guess in zip(picks, [*draft, None], strict=True):
            self._append(pick)
            self._accepted += pick.token == guess
            if (reason := self._reason_to_end()) or pick.token != guess:
                break
        tokens = self.sequence.tokens[self.prompt_length + before :]
        text = self._stream.add(tokens, last=reason is not None)
        result = None if reason is None else self.completion(reason)
        return Update(self.request_id, text, tokens, self._logprobs[before:], reason, result)

    def completion(self, reason: FinishReason) -> Completion:
        tokens, skip = self.sequence.tokens, self.settings.skip_special_tokens
        return Completion(
            request_id=self.request_id,
            text=self._stream.text,
            full_text=self._tokenizer.decode(tokens, skip_special_tokens=skip),
            prompt_token_ids=tokens[: self.prompt_length],
            token_ids=tokens[self.prompt_length :],
            logprobs=self._logprobs,
            finish_reason=reason,
            cached_tokens=self.sequence.cached_tokens or 0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            logits=_stacked(self._logits),
            scores=_stacked(self._scores),
            prompt_logits=_stacked(self._prompt_logits),
        )

    def _append(self, pick: ChosenToken) -> None:
        self.sequence.tokens.append(pick.token)
        self._logprobs.append(pick.logprob)
        # A view would keep the whole batch's logits alive.
        if pick.logits is not None:
            self._logits.append(pick.logits.clone())
        if pick.scores is not None:
            self._scores.append(pick.scores.clone())

    def _reason_to_end(self) -> FinishReason | None:
        tokens, settings = self.sequence.tokens, self.settings
        if tokens[-1] in settings.eos_token_ids:
            return "eos"
        stops = settings.stop_strings
        if stops and completes_stop_string(self._tokenizer, tokens, stops):
            return "stop"
        return "length" if len(self._logprobs) >= settings.max_new_tokens else None


def _stacked(rows: list[Tensor]) -> Tensor | None:
    return torch.stack(rows) if rows else None
