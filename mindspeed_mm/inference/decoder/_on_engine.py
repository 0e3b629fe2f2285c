"""The decoder whose model is an `InferenceEngine`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mindspeed_mm.inference import InferenceEngine, PreparedRequest, Update

from ._base import Decoder
from ._fields import Row
from ._types import (
    Array,
    DraftRequest,
    GenerationResponse,
    MultimodalEncResponse,
    PreprocResponse,
    Request,
    RequestValidationError,
    Response,
)


@dataclass
class _Prepared(PreprocResponse):
    requests: list[PreparedRequest] = field(default_factory=list)


@dataclass
class _Generated(GenerationResponse):
    text: str = ""  # the engine has decoded it, in the context of the tokens before


class EngineDecoder(Decoder):
    """A `Decoder` that generates with an `InferenceEngine`.

    Without streaming, each prompt gets one response when it ends. Its text is the prompt plus the
    completion, unless the request sets `exclude_input_in_output`. Drafts come from the engine's
    draft model, or else from prompt lookup, and never change the tokens. All tensor-parallel ranks
    must decode the same requests.

    Args:
        engine: an engine that nobody else uses during a call of `decode`.
        streaming: whether each prompt gets a response in every step, with the new text.
        accumulate: whether a streamed response holds all text so far instead.
        chat: whether each prompt is a user's message for the model's chat template.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        streaming: bool = False,
        accumulate: bool = False,
        *,
        chat: bool = False,
    ) -> None:
        super().__init__(streaming, accumulate)
        self.engine, self.chat = engine, chat

    def prepare(self, request: Request) -> list[PreparedRequest]:
        """Check a request, and return each of its prompts as `engine.submit` takes it.

        Raises:
            RequestValidationError: if a prompt or a setting is refused.
        """
        request.validate()
        rows = [Row(request, index) for index in range(len(request.text_input))]
        prepared = []
        for row in rows:
            try:
                for flag in ("return_log_probs", "exclude_input_in_output"):
                    row.scalar(flag)
                config = row.generation_config(self.engine.tokenizer)
                text, images, videos = row.prompt()
                prepared.append(
                    self.engine.prepare(
                        text, images=images, videos=videos, generation_config=config, chat=self.chat
                    )
                )
            except ValueError as error:
                where = f"Prompt {row.index} of the request: " if len(rows) > 1 else ""
                raise RequestValidationError(f"{where}{error}") from error
        return prepared

    def preprocess(self, request: Request) -> PreprocResponse:
        """Check and tokenise a request. The ids are padded on the right with its `pad_id`."""
        requests = self.prepare(request)
        lengths = np.array([[len(prepared.token_ids)] for prepared in requests], np.int32)
        ids = np.zeros((len(requests), lengths.max()), np.int32)
        for index, prepared in enumerate(requests):
            ids[index] = Row(request, index).scalar("pad_id") or 0
            ids[index, : len(prepared.token_ids)] = prepared.token_ids
        return _Prepared(input_ids=ids, input_lengths=lengths, requests=requests)

    def _multimodal_enc_generate(self, request: Request) -> MultimodalEncResponse:
        return MultimodalEncResponse()  # the engine encodes images when their tokens come up

    def _speculate(
        self, preproc: PreprocResponse, request: Request, encoded: MultimodalEncResponse | None
    ) -> GenerationResponse:
        # The engine takes the turns itself, and so keeps both models' caches between them.
        return self._generate_non_streaming(preproc, request)

    def _generate(
        self,
        preproc: PreprocResponse,
        request: Request,
        draft_request: DraftRequest | None = None,
        multimodal_enc_response: MultimodalEncResponse | None = None,
    ) -> Iterator[GenerationResponse]:
        return self._run(preproc, request, self._streaming)

    def _generate_non_streaming(
        self,
        preproc: PreprocResponse,
        request: Request,
        draft_request: DraftRequest | None = None,
        multimodal_enc_response: MultimodalEncResponse | None = None,
    ) -> GenerationResponse:
        (response,) = self._run(preproc, request, streaming=False)
        return response

    def _run(
        self, preproc: PreprocResponse, request: Request, streaming: bool
    ) -> Iterator[GenerationResponse]:
        assert isinstance(preproc, _Prepared)
        if self.engine.has_unfinished():
            raise RuntimeError(
                "The engine has other requests, whose results this decoder would drop. Finish or "
                "cancel them first, or call engine.submit and engine.advance for all."
            )
        rows = {self.engine.submit(p): Row(request, i) for i, p in enumerate(preproc.requests)}
        so_far = dict.fromkeys(rows, Update("", "", [], []))
        try:
            while self.engine.has_unfinished():
                for update in self.engine.advance():
                    key = update.request_id
                    so_far[key] = _joined(so_far[key], update)
                    if streaming:
                        shown = so_far[key] if self._accumulate else update
                        yield _response(rows[key], update.token_ids, shown, so_far[key])
                    elif update.result is not None:
                        yield _final_response(rows[key], so_far[key])
        finally:  # the caller may stop reading early
            for key in rows:
                self.engine.cancel(key)

    def _postprocess(
        self, tokens: Array, sequence_lengths: Array | None, gen_response: GenerationResponse
    ) -> Response:
        assert isinstance(gen_response, _Generated)
        return Response(
            text_output=np.array([gen_response.text], dtype=object),
            cum_log_probs=gen_response.cum_log_probs,
            output_log_probs=gen_response.output_log_probs,
            context_logits=gen_response.context_logits,
            generation_logits=gen_response.generation_logits,
            batch_index=gen_response.batch_index,
        )


def _joined(old: Update, new: Update) -> Update:
    tokens, logprobs = old.token_ids + new.token_ids, old.logprobs + new.logprobs
    return replace(new, text=old.text + new.text, token_ids=tokens, logprobs=logprobs)


def _final_response(row: Row, so_far: Update) -> _Generated:
    assert so_far.result is not None
    if row.scalar("exclude_input_in_output"):
        return _response(row, so_far.token_ids, so_far, so_far)
    tokens = so_far.result.prompt_token_ids + so_far.token_ids
    return _response(row, tokens, replace(so_far, text=so_far.result.full_text), so_far)


def _response(row: Row, tokens: list[int], shown: Update, so_far: Update) -> _Generated:
    response = _Generated(
        output_ids=np.array([[tokens]], np.int32),
        sequence_length=np.array([[len(tokens)]], np.int32),
        batch_index=np.array([[row.index]], np.int32),
        text=shown.text,
    )
    if row.scalar("return_log_probs"):
        response.output_log_probs = np.array([[shown.logprobs]], np.float32)
        response.cum_log_probs = np.array([[sum(so_far.logprobs)]], np.float32)
    if (result := shown.result) is not None:
        if result.logits is not None:
            response.generation_logits = result.logits.numpy()[None, None]
        if result.prompt_logits is not None:
            response.context_logits = result.prompt_logits.numpy()[None]
    return response
