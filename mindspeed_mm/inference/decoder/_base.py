"""The order of the steps through which a decoder passes a request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ._types import (
    Array,
    DraftRequest,
    GenerationResponse,
    MultimodalEncResponse,
    PreprocResponse,
    Request,
    RequestValidationError,
    Response,
    values_of,
)


class Decoder:
    """Runs requests through the hooks of a subclass.

    `EngineDecoder` is the subclass for our engine. For another model, define the hooks that your
    requests use:

    - `preprocess(request)` tokenises the prompts.
    - `_generate_non_streaming(preproc, request, draft_request, multimodal_enc_response)` returns a
      `GenerationResponse` with the full sequence. Given a draft, it returns the inputs, the
      accepted tokens, and one more.
    - `_generate` takes the same arguments. It yields new tokens when streaming, and otherwise the
      full sequence of each prompt of a batch.
    - `_draft_generate_non_streaming(preproc, request, num_draft_tokens)` returns the inputs
      followed by at most that many tokens.
    - `_multimodal_enc_generate(request)` returns a `MultimodalEncResponse`.
    - `_postprocess(tokens, sequence_lengths, gen_response)` turns tokens into a `Response`.

    Args:
        streaming: whether there is a response for each item that `_generate` yields.
        accumulate: whether, when streaming, `_postprocess` gets all tokens so far.
    """

    def __init__(self, streaming: bool = False, accumulate: bool = False) -> None:
        self._streaming, self._accumulate = streaming, accumulate
        self._accumulated_tokens: dict[int, list[int]] = defaultdict(list)

    def decode(
        self, request: Request, speculative_decoding: bool = False, is_multimodal: bool = False
    ) -> Iterator[Response]:
        """Yield the responses to a request.

        Args:
            request: the prompts with their settings. This base class does not validate it.
            speculative_decoding: whether a draft proposes tokens for the target to check. The
                request must then hold one prompt, and gets one response.
            is_multimodal: whether to call `_multimodal_enc_generate` first.
        """
        self.reset_decoder()
        batch_size = len(request.text_input)
        if speculative_decoding and batch_size != 1:
            raise RequestValidationError(
                f"Speculative decoding takes one prompt at a time, but text_input has {batch_size}."
            )
        preproc = self.preprocess(request)
        encoded = self._multimodal_enc_generate(request) if is_multimodal else None
        if speculative_decoding:
            last = self._speculate(preproc, request, encoded)
            yield self._postprocess(last.output_ids, None, last)
        elif self._streaming or batch_size > 1:
            for item in self._generate(preproc, request, None, encoded):
                yield self.postprocess(item)
        else:
            yield self.postprocess(self._generate_non_streaming(preproc, request, None, encoded))

    def reset_decoder(self) -> None:
        """Forget the accumulated tokens."""
        self._accumulated_tokens.clear()

    def postprocess(self, gen_response: GenerationResponse) -> Response:
        """Turn generated tokens into a response, after adding them to those accumulated."""
        ids = gen_response.output_ids
        if not (self._streaming and self._accumulate):
            return self._postprocess(ids, None, gen_response)
        if ids.ndim != 3 or ids.shape[:2] != (1, 1):
            raise ValueError(
                f"Tokens accumulate for one prompt and one beam at a time, but output_ids is "
                f"{list(ids.shape)}. Yield [1, 1, tokens] with its batch_index."
            )
        tokens = self._accumulated_tokens[next(iter(values_of(gen_response.batch_index)), 0)]
        tokens += values_of(ids)
        lengths = np.array([[len(tokens)]], np.int32)
        return self._postprocess(np.array([[tokens]], ids.dtype), lengths, gen_response)

    def _speculate(
        self, preproc: PreprocResponse, request: Request, encoded: MultimodalEncResponse | None
    ) -> GenerationResponse:
        """Let draft and target take turns, and return the target's last response."""
        tokens = _first_sequence(preproc.input_ids, preproc.input_lengths)
        start, endings = len(tokens), _endings(preproc, request)
        limit = start + values_of(request.max_tokens)[0]
        while True:
            lengths = np.array([[len(tokens)]], np.int32)
            inputs = PreprocResponse.with_new_inputs(preproc, np.array([tokens], np.int32), lengths)
            draft, drafted = self._propose(inputs, request, limit)
            response = self._generate_non_streaming(inputs, request, draft, encoded)
            before, tokens = tokens, _first_sequence(response.output_ids, response.sequence_length)
            end = _first_end(tokens, start, endings, limit)
            if end is not None:
                return _truncated(response, end, len(tokens) - end)
            if len(tokens) <= len(before) or tokens == drafted:
                return response

    def _propose(
        self, inputs: PreprocResponse, request: Request, limit: int
    ) -> tuple[DraftRequest, list[int] | None]:
        """Return the draft's proposal, and its full output."""
        length = inputs.input_ids.shape[1]
        count = min(max(values_of(request.num_draft_tokens), default=0), limit - length - 1)
        if count <= 0:
            return DraftRequest(), None
        response = self._draft_generate_non_streaming(inputs, request, count)
        drafted = _first_sequence(response.output_ids, response.sequence_length)
        if not (proposal := drafted[length:]):
            return DraftRequest(), drafted
        draft = DraftRequest(np.array([proposal], np.int32))
        if any(values_of(request.use_draft_logits)) and response.generation_logits is not None:
            draft.draft_logits = response.generation_logits[:1, 0, -len(proposal) :]
        return draft, drafted

    # The hooks

    def preprocess(self, request: Request) -> PreprocResponse:
        """Tokenise the prompts of a request. A subclass must define this."""
        raise self._missing("preprocess")

    def _postprocess(
        self, tokens: Array, sequence_lengths: Array | None, gen_response: GenerationResponse
    ) -> Response:
        raise self._missing("_postprocess")

    def _multimodal_enc_generate(self, request: Request) -> MultimodalEncResponse:
        raise self._missing("_multimodal_enc_generate")

    def _draft_generate_non_streaming(
        self, preproc: PreprocResponse, request: Request, num_draft_tokens: int
    ) -> GenerationResponse:
        """Return the inputs followed by at most `num_draft_tokens` tokens."""
        raise self._missing("_draft_generate_non_streaming")

    def _generate(
        self,
        preproc: PreprocResponse,
        request: Request,
        draft_request: DraftRequest | None = None,
        multimodal_enc_response: MultimodalEncResponse | None = None,
    ) -> Iterator[GenerationResponse]:
        """Yield new tokens when streaming, and otherwise each prompt's full sequence."""
        raise self._missing("_generate")

    def _generate_non_streaming(
        self,
        preproc: PreprocResponse,
        request: Request,
        draft_request: DraftRequest | None = None,
        multimodal_enc_response: MultimodalEncResponse | None = None,
    ) -> GenerationResponse:
        """Return the full sequence. With a draft: the inputs, what is accepted, and one more."""
        raise self._missing("_generate_non_streaming")

    def _missing(self, hook: str) -> NotImplementedError:
        return NotImplementedError(f"This request needs {type(self).__name__} to define {hook}.")


def _first_sequence(ids: Array, lengths: Array) -> list[int]:
    """Return the first sequence of a batch, without its padding."""
    row = ids.reshape(-1, ids.shape[-1])[0].tolist()
    return row[: next(iter(values_of(lengths)), None)]


def _endings(preproc: PreprocResponse, request: Request) -> list[list[int]]:
    """Return the stop words, and the EOS ids as words of one token."""
    stops = preproc.stop_words_list
    rows = [] if stops is None or stops.size == 0 else stops[0].tolist()
    rows += [[token] for token in values_of(preproc.end_id) or values_of(request.end_id)]
    return [word for row in rows if (word := [token for token in row if token >= 0])]


def _first_end(tokens: list[int], start: int, endings: list[list[int]], limit: int) -> int | None:
    """Return the length at which plain decoding would have ended, if `tokens` reach it."""
    for end in range(start + 1, len(tokens) + 1):
        if end >= limit or any(tokens[max(end - len(w), start) : end] == w for w in endings):
            return end
    return None


def _truncated(response: GenerationResponse, length: int, dropped: int) -> GenerationResponse:
    if not dropped:
        return response
    kept = replace(response, output_ids=response.output_ids[..., :length])
    kept.sequence_length = np.full((1, 1), length, np.int32)
    if response.generation_logits is not None:
        kept.generation_logits = response.generation_logits[:, :, :-dropped]
    if (logprobs := response.output_log_probs) is not None:
        kept.output_log_probs = logprobs[..., :-dropped]
        if response.cum_log_probs is not None:
            kept.cum_log_probs = response.cum_log_probs - logprobs[..., -dropped:].sum(-1)
    return kept
