"""One call of `ModelStreamInfer`, whose requests are answered side by side."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as messages

from ._errors import RequestError, Status, error_for_client
from ._grpc_messages import EMPTY_FINAL, parameters_of, parse, read_request, response_of
from ._outbox import Outbox
from ._service import LONGEST_ID, Service
from ._tensors import Arrays


class Stream:
    """A stream ends with OK only if its client has ended it, and every request was answered.

    As in Triton, only a decoupled model's replies may overtake one another. Other models' clients
    need not send ids.
    """

    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._context = service, context
        headers = dict(context.invocation_metadata())
        self._ends_on_error = headers.get("triton_grpc_error", "").lower() == "true"
        self._outbox = Outbox(service.memory, context.write, self._abort)
        # Refusals pile up too, if the client sends without reading.
        self._unanswered = asyncio.Semaphore(2 * service.limits.max_queue_size + 1)
        self._answers: set[asyncio.Task] = set()
        self._failure: RequestError | None = None
        self._reader = asyncio.create_task(self._read())

    async def run(self) -> None:
        try:
            await asyncio.wait([self._reader])
            if self._answers:
                await asyncio.wait(self._answers)
            await self._outbox.flush()
        finally:  # the client may have left
            self._cancel()
            self._outbox.close()
        if self._failure is not None:
            raise RequestError(str(self._failure), self._failure.status)
        self._reader.result()

    def stop_reading(self, reason: RequestError) -> None:
        """End with `reason` after the last reply, since more requests may be on their way."""
        if self._reader.cancel():
            self._failure = self._failure or reason

    def _abort(self, reason: RequestError) -> None:
        self._failure = self._failure or reason
        self._cancel()

    def _cancel(self) -> None:
        for task in (self._reader, *self._answers):
            task.cancel()

    async def _read(self) -> None:
        ahead: asyncio.Task | None = None
        while await self._unanswered.acquire():
            unread = [await self._context.read()]
            if unread[0] is grpc.aio.EOF:
                return
            answer = asyncio.create_task(self._answer(unread, ahead))
            ahead = None if self._service.signature.streams else answer
            self._answers.add(answer)
            answer.add_done_callback(self._answers.discard)

    async def _answer(self, unread: list[bytes], ahead: asyncio.Task | None) -> None:
        """Answer one request, after `ahead`. A refusal that waits for its turn holds no input."""
        if (refusal := await self._try(unread, ahead)) is None:
            return
        request_id, text, status = refusal
        await _turn_after(ahead)
        if self._ends_on_error:
            self._abort(RequestError(text, status))
        else:
            self._put(request_id, {}, True, text)

    async def _try(
        self, unread: list[bytes], ahead: asyncio.Task | None
    ) -> tuple[str, str, Status] | None:
        """Take the message out of `unread`, and send its replies. Or return its id and error."""
        service, request_id, size = self._service, "", len(unread[0])
        try:
            message = parse(messages.ModelInferRequest, unread.pop())
            request_id = message.id[: LONGEST_ID + 1]
            empty_final = parameters_of(message).get(EMPTY_FINAL)
            with service.admit() as job:
                request = read_request(service, job, message, size)
                del message  # the request has its own copy of the tensors
                async for reply in service.stream(job, request):
                    await _turn_after(ahead)
                    self._put(request_id, reply.outputs, reply.final and not empty_final)
        except Exception as error:
            return request_id, *error_for_client(error)
        if empty_final:
            self._put(request_id, {}, True)
        return None

    def _put(self, request_id: str, outputs: Arrays, final: bool, error: str = "") -> None:
        response = response_of(self._service, request_id, outputs)
        response.parameters["triton_final_response"].bool_param = final
        wrapped = messages.ModelStreamInferResponse(infer_response=response, error_message=error)
        self._outbox.put(wrapped.SerializeToString(), self._unanswered.release if final else None)


async def _turn_after(ahead: asyncio.Task | None) -> None:
    if ahead is not None and not ahead.done():
        await asyncio.wait([ahead])
