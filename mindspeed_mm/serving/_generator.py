"""Serve an `InferenceEngine`: the prompts of all requests share its batch."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from mindspeed_mm.inference import InferenceEngine, PreparedRequest, Update
from mindspeed_mm.inference.decoder import EngineDecoder

from ._errors import RequestError, Status
from ._generator_inputs import decoder_request
from ._generator_outputs import log_probs_of, outputs_of, stacked, token_ids_of
from ._generator_signature import generator_signature
from ._jobs import Job, Reply
from ._limits import Limits
from ._ranks import Ranks
from ._tensors import Arrays
from ._worker import Worker

_LOGIT_BYTES = 4


class _Order(NamedTuple):
    cancel: list[int]
    submit: dict[int, PreparedRequest]


@dataclass(eq=False)
class _Prompt:
    """One row of a request. Its text and tokens start over when it has to run again."""

    job: Job
    index: int
    request: PreparedRequest
    echoes: bool
    wants_log_probs: bool
    wants_token_ids: bool
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sent_text: str = ""
    sent_tokens: int = 0


@dataclass
class _Progress:
    """A job's payload. It does not point back at the job, so that both go with their last user."""

    requests: list[PreparedRequest]
    echoes: list[bool]
    wants_log_probs: list[bool]
    wants_token_ids: list[bool]
    finished: dict[int, Arrays] = field(default_factory=dict)


class GeneratorWorker(Worker):
    def __init__(self, engine: InferenceEngine, ranks: Ranks, limits: Limits, chat: bool) -> None:
        super().__init__()
        if engine.has_unfinished():
            raise ValueError("The engine has unfinished requests. Finish or cancel them first.")
        self._engine, self._ranks, self._limits = engine, ranks, limits
        self._decoder = EngineDecoder(engine, chat=chat)
        self._vocabulary = engine.model.decoder.config.vocab_size
        rows = engine.limits.max_batch_size
        self.signature = generator_signature(rows, self._vocabulary, engine.tokenizer, limits)
        # One thread, since a processor is not made for more, and a decoded image is large.
        self._preparing = ThreadPoolExecutor(1, "prepare")
        self._ids = itertools.count()
        self._running: dict[int, _Prompt] = {}
        self._to_retry: deque[list[_Prompt]] = deque()
        self._to_cancel: list[int] = []
        self._submitted: set[int] = set()  # what the engine holds, on every rank

    # Requests

    async def prepare(self, job: Job, inputs: Arrays) -> int:
        def flags(name: str, default: bool = False) -> list[bool]:
            return inputs[name][:, 0].tolist() if name in inputs else [default] * job.rows

        if len(set(flags("stream"))) > 1:
            raise RequestError("stream must be the same for all prompts of a request.")
        job.streams = flags("stream")[0]
        loop = asyncio.get_running_loop()
        requests = await loop.run_in_executor(self._preparing, self._read, inputs)
        echoes = [not excluded for excluded in flags("exclude_input_in_output", True)]
        wanted = flags("return_log_probs"), flags("return_token_ids")
        job.payload = _Progress(requests, echoes, *wanted)
        return sum(request.image_bytes for request in requests) + self._logit_bytes(
            inputs, requests
        )

    def _read(self, inputs: Arrays) -> list[PreparedRequest]:
        return self._decoder.prepare(decoder_request(inputs, self._limits))

    def _logit_bytes(self, inputs: Arrays, requests: list[PreparedRequest]) -> int:
        steps = {
            "return_context_logits": max(len(request.token_ids) for request in requests),
            "return_generation_logits": int(inputs["max_tokens"].max()),
        }
        asked = sum(count for name, count in steps.items() if name in inputs and inputs[name].any())
        size = len(requests) * asked * self._vocabulary * _LOGIT_BYTES
        if size > self._limits.max_body_bytes:
            raise RequestError(
                f"The logits would take {size} bytes, more than "
                f"max_body_bytes={self._limits.max_body_bytes}. Ask for those of fewer tokens.",
                Status.TOO_LARGE,
            )
        return size

    # Steps

    def step(self) -> None:
        for key in [key for key, prompt in self._running.items() if prompt.job.ended]:
            self._to_cancel.append(key)
            del self._running[key]
        entering = {next(self._ids): prompt for prompt in self._next_prompts()}
        self._running |= entering
        if not (self._running or self._to_cancel):
            return
        order = _Order(self._to_cancel, {key: each.request for key, each in entering.items()})
        self._to_cancel, start = [], time.monotonic_ns()
        try:
            updates = self._ranks.order(self.execute, order)
        except RequestError as error:
            self._bisect_batch(error)
            return
        if self._running:
            self.statistics.count_batch(len(self._running), (0, time.monotonic_ns() - start, 0))
        for update in updates:
            self._pass_on(update)

    def _next_prompts(self) -> list[_Prompt]:
        if self._to_retry:
            group = [] if self._running else self._to_retry.popleft()
            return [prompt for prompt in group if not prompt.job.ended]
        waiting = self.inbox.wait(0 if self._running or self._to_cancel else self.IDLE_SECONDS)
        room = self.signature.max_batch_size - len(self._running)
        count = sum(rows <= room for rows in itertools.accumulate(job.rows for job in waiting))
        return [prompt for job in self.inbox.take(waiting[:count]) for prompt in _prompts_of(job)]

    def _bisect_batch(self, error: RequestError) -> None:
        """The model raised. Run each half of the batch again, to find the prompt to blame."""
        prompts = list(self._running.values())
        self._to_cancel, self._running = list(self._running), {}
        for prompt in prompts:
            prompt.text, prompt.token_ids, prompt.logprobs = "", [], []
        if len(prompts) == 1:
            prompts[0].job.answer(error)
        elif prompts:
            self._to_retry.extendleft([prompts[len(prompts) // 2 :], prompts[: len(prompts) // 2]])

    def execute(self, order: _Order) -> list[Update]:
        for key in order.cancel:
            self._engine.cancel(key)
        self._submitted = self._submitted - {*order.cancel} | order.submit.keys()
        for key, request in order.submit.items():
            self._engine.submit(request, key)
        updates = self._engine.advance()
        self._submitted -= {update.request_id for update in updates if update.result is not None}
        return updates

    def _pass_on(self, update: Update) -> None:
        key, result = int(update.request_id), update.result
        prompt = self._running[key] if result is None else self._running.pop(key)
        job, finished = prompt.job, prompt.job.payload.finished
        prompt.text += update.text
        prompt.token_ids += update.token_ids
        prompt.logprobs += update.logprobs
        if result is None and not (job.streams and len(prompt.text) > len(prompt.sent_text)):
            return
        if not prompt.text.startswith(prompt.sent_text):  # it rounded otherwise in another batch
            job.answer(RequestError("The answer was interrupted. Try later.", Status.TRY_LATER))
            return
        text = prompt.text[len(prompt.sent_text) :]
        if result is not None and prompt.echoes and not job.streams:
            text = result.full_text
        row = outputs_of(prompt.index, text, result)
        if prompt.wants_log_probs:
            row |= log_probs_of(prompt.logprobs, prompt.sent_tokens)
        if prompt.wants_token_ids:
            row |= token_ids_of(prompt.token_ids[prompt.sent_tokens :])
        prompt.sent_text, prompt.sent_tokens = prompt.text, len(prompt.logprobs)
        if result is not None:
            finished[prompt.index] = row
        job.compute_ns = (0, time.monotonic_ns() - job.started_ns, 0)
        if job.streams:
            job.answer(Reply(row, final=len(finished) == job.rows))
        elif len(finished) == job.rows:
            job.answer(Reply(stacked([finished[i] for i in range(job.rows)]), final=True))

    def gauges(self) -> dict[str, tuple[str, int]]:
        blocks = self._engine.limits.num_blocks
        used = blocks - self._engine.request_handler.blocks.num_free
        return {
            "mindspeed_mm_running_prompts": ("Prompts in the engine", len(self._submitted)),
            "mindspeed_mm_cache_blocks": ("Blocks of the KV cache", blocks),
            "mindspeed_mm_cache_blocks_used": ("Blocks that running prompts hold", used),
        }

    def close(self) -> None:
        self._preparing.shutdown(cancel_futures=True)
        for key in self._submitted:
            self._engine.cancel(key)


def _prompts_of(job: Job) -> list[_Prompt]:
    progress: _Progress = job.payload
    wanted = progress.echoes, progress.wants_log_probs, progress.wants_token_ids
    rows = zip(progress.requests, *wanted, strict=True)
    return [_Prompt(job, index, *row) for index, row in enumerate(rows)]
