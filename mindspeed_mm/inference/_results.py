"""The results that the engine returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from ._requests import RequestId

FinishReason = Literal["eos", "stop", "length", "cancelled"]


@dataclass(frozen=True)
class Completion:
    """The result of a request.

    Attributes:
        request_id: the id under which the request was queued.
        text: the new text, without special tokens unless `skip_special_tokens` is off.
        full_text: the same for the prompt plus the completion.
        prompt_token_ids: the tokens of the prompt.
        token_ids: the new tokens, including the EOS or the stop string that ended them.
        logprobs: each new token's log-probability under the model, before any setting applies.
        finish_reason: "eos", "stop" for a stop string, "length" or "cancelled".
        cached_tokens: how many tokens of the prompt were found in the cache.
        drafted_tokens: how many tokens speculation proposed.
        accepted_tokens: how many of those were right.
        logits: `[new tokens, vocabulary]`, with `output_logits`.
        scores: the same after penalties, temperature and filters, with `output_scores`.
        prompt_logits: `[prompt tokens, vocabulary]`, with `output_prompt_logits`.
    """

    request_id: RequestId
    text: str
    full_text: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    logits: Tensor | None = field(default=None, compare=False, repr=False)
    scores: Tensor | None = field(default=None, compare=False, repr=False)
    prompt_logits: Tensor | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Update:
    """What one step added to a request.

    Attributes:
        request_id: the id under which the request was queued.
        text: the new text. It is empty while the tokens end inside a character.
        token_ids: the new tokens. With speculation there may be several.
        logprobs: the log-probability of each of them.
        finish_reason: as in `Completion`. It is None until the last update.
        result: the request's full result. It is None until the last update.
    """

    request_id: RequestId
    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None
    result: Completion | None = None
