"""The protocol's gRPC methods, on tritonclient's own messages."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from ._errors import RequestError, Status, as_request_error
from ._jobs import Job
from ._requests import InferRequest, Input, few, refuse_parameters
from ._service import VERSION, Service
from ._tensors import Arrays, datatype_of, to_bytes

_OPEN_METHODS = ("ServerLive", "ServerReady")  # probes have no token
_EMPTY_FINAL = "triton_enable_empty_final_response"
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint"),
}


class GrpcMethods:
    """Each method reads and parses its messages itself, so it can refuse before it does so."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._readers: set[asyncio.Task] = set()

    def handler(self) -> Any:
        service = self._service

        def of_model(describe: Callable[[], Any]) -> Callable[[Any], Any]:
            def answer(request: Any) -> Any:
                service.check_model(request.name or service.name, request.version)
                return describe()

            return answer

        documents: dict[str, Callable[[Any], Mapping[str, Any]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.accepting},
            "ServerMetadata": lambda _: service.server_metadata(),
            "RepositoryIndex": lambda _: {"models": service.index()},
            "ModelReady": lambda r: {
                "ready": service.accepting and service.has_model(r.name, r.version)
            },
            "ModelMetadata": of_model(service.model_metadata),
            "ModelConfig": of_model(lambda: {"config": service.model_config()}),
            "ModelStatistics": of_model(service.statistics),
        }
        methods = {name: self._document(name, answer) for name, answer in documents.items()}
        methods |= {"ModelInfer": self._infer, "ModelStreamInfer": self._stream}
        handlers = {name: self._guarded(name, method) for name, method in methods.items()}
        return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)

    def end_streams(self) -> None:
        """Stop reading, so that a stream ends with its last reply, not when its client likes."""
        for reader in self._readers:
            reader.cancel()

    def _guarded(self, name: str, method: Callable[[Any], Awaitable[Any]]) -> Any:
        async def handle(_: Any, context: Any) -> Any:
            try:
                if name not in _OPEN_METHODS:
                    headers = dict(context.invocation_metadata())
                    self._service.authorize(headers.get("authorization", ""))
                return await method(context)
            except Exception as raised:
                error = as_request_error(raised)
            return await context.abort(grpc.StatusCode[error.status.grpc], str(error))

        if name == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)

    def _document(self, name: str, answer: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
        async def method(context: Any) -> bytes:
            data = await self._service.upload(context.read())
            request = _parse(getattr(messages, f"{name}Request"), data)
            return getattr(messages, f"{name}Response")(**answer(request)).SerializeToString()

        return method

    async def _infer(self, context: Any) -> bytes:
        with self._service.admit() as job:
            data = await self._service.upload(context.read())
            message = _parse(messages.ModelInferRequest, data)
            reply = await self._service.infer(job, self._read(job, message, len(data)))
            return self._response(message.id, reply.outputs).SerializeToString()

    async def _stream(self, context: Any) -> None:
        """Answer the requests of a stream side by side.

        As in Triton, only a decoupled model's replies may overtake one another. Other models'
        clients need not send ids.
        """
        answers: set[asyncio.Task] = set()
        writing = asyncio.Lock()

        async def write(
            ahead: list[asyncio.Task], response: Any, final: bool, error: str = ""
        ) -> None:
            if ahead:
                await asyncio.wait(ahead)
            response.parameters["triton_final_response"].bool_param = final
            whole = messages.ModelStreamInferResponse(infer_response=response, error_message=error)
            async with writing:
                await context.write(whole.SerializeToString())

        async def read() -> None:
            ahead: list[asyncio.Task] = []
            while (data := await context.read()) is not grpc.aio.EOF:
                answer = asyncio.create_task(self._answer(data, partial(write, ahead)))
                ahead = [] if self._service.signature.streams else [answer]
                answers.add(answer)
                answer.add_done_callback(answers.discard)
                # Refusals pile up too, if the client sends without reading.
                if len(answers) > 2 * self._service.limits.max_queue_size:
                    await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)

        self._readers.add(reader := asyncio.create_task(read()))
        try:
            await asyncio.gather(reader, return_exceptions=True)
            await asyncio.gather(*answers)
        finally:  # the client may have left
            self._readers.remove(reader)
            for task in (reader, *answers):
                task.cancel()

    async def _answer(self, data: bytes, write: Callable[..., Awaitable[None]]) -> None:
        request_id = ""
        try:
            message = _parse(messages.ModelInferRequest, data)
            request_id, empty_final = message.id, _parameters(message).get(_EMPTY_FINAL)
            with self._service.admit() as job:
                async for reply in self._service.stream(job, self._read(job, message, len(data))):
                    response = self._response(request_id, reply.outputs)
                    await _or_cancel(write(response, reply.final and not empty_final))
                if empty_final:
                    await _or_cancel(write(self._response(request_id, {}), True))
        except Exception as raised:
            error = as_request_error(raised)
            if error.status is not Status.CANCELLED:
                response = self._response(request_id, {})
                await asyncio.gather(write(response, True, str(error)), return_exceptions=True)

    def _read(self, job: Job, message: Any, size: int) -> InferRequest:
        self._service.check_model(message.model_name, message.model_version)
        self._service.charge(job, size)
        raw = message.raw_input_contents
        if raw and len(raw) != len(message.inputs):
            raise RequestError(
                f"There are {len(message.inputs)} inputs, but {len(raw)} raw_input_contents."
            )
        for tensor in (*few("inputs", message.inputs), *few("outputs", message.outputs)):
            refuse_parameters(repr(tensor.name), tensor.parameters)
        inputs = [_input(x, raw[i] if raw else None) for i, x in enumerate(message.inputs)]
        parameters = {k: v for k, v in _parameters(message).items() if k != _EMPTY_FINAL}
        return InferRequest(inputs, [x.name for x in message.outputs], message.id, parameters)

    def _response(self, request_id: str, outputs: Arrays) -> Any:
        response = messages.ModelInferResponse(
            model_name=self._service.name, model_version=VERSION, id=request_id
        )
        for name, array in outputs.items():
            response.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
            response.raw_output_contents.append(to_bytes(array))
        return response


async def _or_cancel(writing: Awaitable[None]) -> None:
    try:
        await writing
    except (grpc.aio.BaseError, asyncio.InvalidStateError):
        raise RequestError("The client has left.", Status.CANCELLED) from None


def _parse(kind: Any, data: Any) -> Any:
    if data is grpc.aio.EOF:  # also when gRPC itself has refused the message for its size
        raise RequestError("The call has no message.")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"The message is not a {kind.__name__}.") from None


def _parameters(message: Any) -> dict[str, Any]:
    return {
        name: getattr(value, value.WhichOneof("parameter_choice") or "bool_param")
        for name, value in few("parameters", message.parameters).items()
    }


def _input(tensor: Any, raw: bytes | None) -> Input:
    if raw is None:
        field = f"{_CONTENTS.get(tensor.datatype, tensor.datatype.lower())}_contents"
        known = field in tensor.contents.DESCRIPTOR.fields_by_name
        data = getattr(tensor.contents, field) if known else []
    elif tensor.contents.ListFields():
        raise RequestError(f"The input {tensor.name!r} has contents beside raw_input_contents.")
    else:
        data = memoryview(raw)
    return Input(tensor.name, tensor.datatype, tensor.shape, data)
