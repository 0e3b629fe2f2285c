"""`InferenceEngine`, the interface through which callers generate text."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from ._batch import Batcher
from ._checks import listed
from ._config import InferenceConfig
from ._generation import Generation
from ._image_inputs import takes_videos
from ._models import as_generator
from ._prompts import PromptReader
from ._recurrent import require_no_state
from ._requests import PreparedRequest, RefusedRequests, RequestId
from ._results import Completion, Update
from ._settings import given_fields
from .conversations import Conversation, is_conversation

_LOOKUP_TOKENS = 15
_DRAFT_MODEL_TOKENS = 4


class InferenceEngine:
    """Generates text for many requests at once, on the weights and the ranks of a model.

    Queue requests with `add_request`. Then call `generate` or `complete` to run them all, or
    `advance` to stream.

    All tensor-parallel ranks must make the same calls in the same order, and they get the same
    results. Building the engine and running it are collectives. Preparing, adding and cancelling
    requests send nothing. Context and pipeline parallelism are not supported, nor is expert
    parallelism that spans replicas.

    Args:
        model: one of our language models, whose weights the engine shares, or a transformers model,
            which it copies into the current context.
        tokenizer: the model's tokenizer or, for images and videos, its processor.
        inference_config: the limits. None means the defaults.
        verbose: whether the first rank prints the limits, and a line for each finished request.
        draft: a smaller model with the same tokenizer, or "prompt_lookup". Requests then speculate
            unless they set `num_draft_tokens=0`. That changes their speed, but not their tokens.
            It is refused if either model has a recurrent state, as Qwen3.5 does.

    Attributes:
        limits: the config's sizes, with the defaults filled in.
        request_handler: the scheduler, with its `waiting` and `running` sequences.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        inference_config: InferenceConfig | None = None,
        verbose: bool = False,
        *,
        draft: Any = None,
    ) -> None:
        self.inference_config = config = inference_config or InferenceConfig()
        if not isinstance(config, InferenceConfig):
            raise ValueError(
                f"inference_config is a {type(config).__name__}, but must be an InferenceConfig. "
                "Sampling settings go to add_request or generate."
            )
        if not hasattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token_id"):
            raise ValueError(
                f"tokenizer is a {type(tokenizer).__name__}. Pass the model's AutoTokenizer or, "
                "for images, its AutoProcessor."
            )
        if isinstance(draft, str) and draft != "prompt_lookup":
            raise ValueError(f"draft={draft!r} must be a loaded model, or 'prompt_lookup'.")
        self.model = as_generator(model, config.dtype)
        small = None if isinstance(draft, str | None) else as_generator(draft, config.dtype)
        if draft is not None:
            require_no_state(self.model)
        if small is not None:
            require_no_state(small)
        self._batcher = Batcher(self.model, small, config)
        self.limits, self.request_handler = self._batcher.limits, self._batcher.scheduler
        defaults = given_fields(self.model.generation_config)
        if draft is not None:
            defaults["num_draft_tokens"] = _LOOKUP_TOKENS if small is None else _DRAFT_MODEL_TOKENS
        self._reader = PromptReader(
            tokenizer,
            self.limits,
            vocab_size=self.model.decoder.config.vocab_size,
            image_token_id=getattr(self.model, "image_token_id", None),
            video_token_id=getattr(self.model, "video_token_id", None),
            takes_videos=takes_videos(self.model),
            takes_drafts=not self._batcher.is_recurrent,
            defaults=defaults,
        )
        self.tokenizer = self._reader.tokenizer
        self._live: dict[RequestId, Generation] = {}
        self._ended: dict[RequestId, Update] = {}  # live until a call has returned their results
        self._counter = itertools.count()
        self._verbose = verbose and self.model.parallel.tp_rank == 0
        self._report(f"{type(self.model).__name__} on {self.model.device}: {self.limits}")

    def add_request(
        self,
        requests_id: Sequence[RequestId] | RequestId | None = None,
        prompts: Sequence[str | Conversation] | str | Conversation | None = None,
        prompts_token_ids: Any = None,
        *,
        request_ids: Sequence[RequestId] | RequestId | None = None,
        images: Any = None,
        videos: Any = None,
        generation_config: Any = None,
        chat: bool = False,
    ) -> list[RequestId]:
        """Queue one prompt or a list of them. Give either `prompts` or `prompts_token_ids`.

        Args:
            requests_id: an integer or a string for each prompt. None lets the engine number them.
            prompts: each is a text, or a list of messages as `apply_chat_template` takes them.
            prompts_token_ids: the token ids of one prompt, or a list with those of each.
            request_ids: another name for `requests_id`.
            images: for each prompt an image, a list of images or None. In a conversation, they fill
                the image parts that hold none.
            videos: for each prompt a video, a list of videos or None, as for `prepare`.
            generation_config: the settings for all prompts, or a list with those of each, as for
                `prepare`. Without it, the requests take those passed to `generate` or `complete`.
            chat: whether each text is a user's message for the model's chat template.

        Returns:
            The ids of the requests.

        Raises:
            RefusedRequests: if some prompts are refused. The others are queued all the same.
        """
        if requests_id is not None and request_ids is not None:
            raise ValueError("requests_id and request_ids are one argument. Give one of them.")
        ids = requests_id if request_ids is None else request_ids
        rows = _by_prompt(ids, prompts, prompts_token_ids, images, videos, generation_config)
        accepted, reasons = [], {}
        for index, (request_id, text, token_ids, pictures, clips, config) in enumerate(rows):
            try:
                request = self.prepare(
                    text,
                    token_ids=token_ids,
                    images=pictures,
                    videos=clips,
                    generation_config=config,
                    chat=chat,
                )
                accepted.append(self.submit(request, request_id))
                self._live[accepted[-1]].has_own_settings = config is not None
            except ValueError as error:
                name = f"Prompt {index}" if request_id is None else f"Request {request_id!r}"
                reasons[index] = f"{name} is refused: {error}"
        if reasons:
            rest = [f"The other {len(accepted)} are queued."] if accepted else []
            raise RefusedRequests("\n".join([*reasons.values(), *rest]), reasons, accepted)
        return accepted

    def prepare(
        self,
        text: str | Conversation | None = None,
        *,
        token_ids: Any = None,
        images: Any = (),
        videos: Any = (),
        generation_config: Any = None,
        chat: bool = False,
    ) -> PreparedRequest:
        """Tokenise and check one request, without changing the engine.

        Args:
            text: a text, or a list of messages.
            token_ids: the prompt's token ids, instead of `text`.
            images: PIL images, uint8 arrays, the bytes of image files, or paths.
            videos: each is a `Video`, or a source for one: the path or the bytes of a video file, a
                list of frames, or a uint8 array of [frames, height, width, 3].
            generation_config: a `transformers.GenerationConfig`, or a dict of its fields. Other
                fields come from the model's own. A request that samples and has no `seed` draws one
                from torch's default generator.
            chat: whether the text is a user's message for the model's chat template.

        Returns:
            The request, for `submit`.

        Raises:
            ValueError: if the prompt, an image, a video or a setting is refused.
        """
        ids, pictures = self._reader.read(text, token_ids, images, videos, chat)
        return PreparedRequest(ids, self._reader.settings(generation_config, len(ids)), pictures)

    def submit(self, request: PreparedRequest, request_id: RequestId | None = None) -> RequestId:
        """Queue a prepared request, and return its id.

        Args:
            request: from `prepare` of this engine, or of one with the same limits.
            request_id: an integer or a string that no unfinished request has. None lets the engine
                choose a number.
        """
        if len(request.token_ids) + request._settings.max_new_tokens > self.limits.max_seq_len:
            raise ValueError(
                f"The request may outgrow max_seq_len={self.limits.max_seq_len}. Prepare it with "
                "this engine, or with one that has the same limits."
            )
        self._reader.check_drafts(request._settings)
        if request_id is None:
            request_id = next(count for count in self._counter if count not in self._live)
        if not isinstance(request_id, Integral | str):
            raise ValueError(f"The request id {request_id!r} must be an integer or a string.")
        if request_id in self._live:
            raise ValueError(
                f"The request id {request_id!r} is a duplicate: that request has not ended yet."
            )
        self._live[request_id] = Generation(request_id, request, self.tokenizer)
        self._batcher.add(self._live[request_id])
        return request_id

    def cancel(self, request_id: RequestId) -> Completion | None:
        """End a request now.

        Returns:
            What it has generated so far, or None if the engine holds no request with this id.
        """
        if (generation := self._live.pop(request_id, None)) is None:
            return None
        if request_id in self._ended:
            return self._ended.pop(request_id).result
        self._batcher.remove(generation)
        return generation.completion("cancelled")

    def has_unfinished(self) -> bool:
        """Say whether the engine holds a request whose result it has not yet returned."""
        return bool(self._live)

    def advance(self) -> list[Update]:
        """Run one batch. All tensor-parallel ranks must call it.

        Returns:
            An update for each request that gained tokens. The engine forgets a request once it has
                returned its last update.
        """
        if not self._live:
            self._batcher.agree()  # another rank may have a request, and would wait
            return []
        updates = list(self._ended.values()) or self._run_batch()
        while self._ended:
            del self._live[self._ended.popitem()[0]]
        return updates

    def step(self) -> list[str]:
        """Run one batch. All tensor-parallel ranks must call it.

        Returns:
            The prompt plus the completion of each request that ended in this batch.
        """
        return [update.result.full_text for update in self.advance() if update.result is not None]

    def complete(self, generation_config: Any = None) -> list[Completion]:
        """Run until no request is left. All tensor-parallel ranks must call it.

        Args:
            generation_config: the settings for the requests that were added without any. If such a
                request has begun under other settings, it starts again.

        Returns:
            The results, in the order in which the requests were queued.
        """
        if generation_config is not None:
            self._apply(generation_config)
        if len(self._ended) == len(self._live):
            self._batcher.agree()  # another rank may have a request, and would wait
        while len(self._ended) < len(self._live):
            self._run_batch()
        updates = [self._ended.pop(request_id) for request_id in self._live]
        self._live.clear()
        return [update.result for update in updates if update.result is not None]

    def generate(self, generation_config: Any = None) -> list[str]:
        """Do `complete`, but return only text. All tensor-parallel ranks must call it.

        Args:
            generation_config: as for `complete`.

        Returns:
            The prompt plus the completion of each request, in the order in which they were queued.
        """
        return [result.full_text for result in self.complete(generation_config)]

    def _run_batch(self) -> list[Update]:
        updates = self._batcher.step()
        for update in updates:
            if (result := update.result) is not None:
                self._ended[update.request_id] = update
                self._report(
                    f"request {result.request_id!r}: {len(result.prompt_token_ids)} + "
                    f"{len(result.token_ids)} tokens, ended by {result.finish_reason}"
                )
        return updates

    def _apply(self, generation_config: Any) -> None:
        self._reader.settings(generation_config, 0)  # refused even if no request takes it
        takers = [
            g for key, g in self._live.items() if not (g.has_own_settings or key in self._ended)
        ]
        checked = [self._reader.settings(generation_config, g.prompt_length) for g in takers]
        for old, settings in zip(takers, checked, strict=True):
            if settings != old.settings:
                request = replace(old.request, _settings=settings)
                new = self._live[old.request_id] = Generation(
                    old.request_id, request, self.tokenizer
                )
                new.has_own_settings = False
                self._batcher.remove(old)
                self._batcher.add(new)

    def _report(self, line: str) -> None:
        if self._verbose:
            print(line, file=sys.stderr)


def _by_prompt(
    ids: Any, texts: Any, token_ids: Any, images: Any, videos: Any, config: Any
) -> list[Any]:
    """Return `add_request`'s arguments as one tuple per prompt."""
    if (texts is None) == (token_ids is None):
        raise ValueError("Give either prompts or prompts_token_ids, by name.")
    if texts is None:
        token_ids = listed("prompts_token_ids", token_ids)
    if isinstance(texts, str) or is_conversation(texts):
        texts, images, videos = [texts], [images], [videos]
    elif token_ids and isinstance(token_ids[0], Integral):
        token_ids, images, videos = [token_ids], [images], [videos]
    texts = None if texts is None else listed("prompts", texts)
    count = len(token_ids if texts is None else texts)
    if count == 0:
        raise ValueError("The list of prompts is empty. Give at least one.")
    columns = {
        "requests_id": [ids] if isinstance(ids, Integral | str) else ids,
        "prompts": texts,
        "prompts_token_ids": token_ids,
        "images": images if isinstance(images, list | tuple | None) else [images],
        "videos": videos if isinstance(videos, list | tuple | None) else [videos],
        "generation_config": config if isinstance(config, list | tuple) else [config] * count,
    }
    lists = {k: [None] * count if v is None else listed(k, v) for k, v in columns.items()}
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries, but there are {count} prompts.")
    return list(zip(*lists.values(), strict=True))
