"""The methods of the gRPC transport.

They are those of the protocol, on tritonclient's own messages, plus gRPC's standard health check.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value
from tritonclient.grpc import service_pb2 as messages

from ._errors import RequestError, Status, error_for_client
from ._grpc_messages import parse, read_request, response_of
from ._grpc_stream import Stream
from ._metadata import server_metadata
from ._service import Service

_OPEN_METHODS = ("ServerLive", "ServerReady")  # probes have no token
_SERVING, _NOT_SERVING = 1, 2  # of grpc.health.v1
_FEWEST_TURNS = 4
_TURN_SECONDS = 1.0


class GrpcMethods:
    """Each method reads and parses its messages itself, so it can refuse before it does so."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._streams: set[Stream] = set()
        self._closed = False

    def handler(self) -> Any:
        service = self._service

        def of_model(describe: Callable[[], Any]) -> Callable[[Any], Any]:
            def answer(request: Any) -> Any:
                service.check_model(request.name or service.name, request.version)
                return describe()

            return answer

        documents: dict[str, Callable[[Any], Mapping[str, Any]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.is_ready},
            "ServerMetadata": lambda _: server_metadata(),
            "RepositoryIndex": lambda _: {"models": service.index()},
            "ModelReady": lambda r: {
                "ready": service.is_ready and service.has_model(r.name, r.version)
            },
            "ModelMetadata": of_model(service.model_metadata),
            "ModelConfig": of_model(lambda: {"config": service.model_config()}),
            "ModelStatistics": of_model(service.statistics),
        }
        methods = {name: self._document(name, answer) for name, answer in documents.items()}
        methods |= {"ModelInfer": self._infer, "ModelStreamInfer": self._stream}
        handlers = {name: self._guarded(name, method) for name, method in methods.items()}
        return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)

    def health_handler(self) -> Any:
        """As in Triton, there is only `Check`, and it gives the readiness for any service name."""

        async def check(*_: Any) -> bytes:
            # A HealthCheckResponse is one integer in field 1, and so is this message.
            # The grpcio-health-checking package needs a newer protobuf than tritonclient allows.
            status = _SERVING if self._service.is_ready else _NOT_SERVING
            return Int32Value(value=status).SerializeToString()

        handlers = {"Check": grpc.stream_unary_rpc_method_handler(check)}
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)

    def end_streams(self) -> None:
        """Stop reading, so that a stream ends with its last reply, not when its client likes."""
        self._closed = True
        for stream in self._streams:
            stream.stop_reading(self._closing_error())

    def _closing_error(self) -> RequestError:
        cause = self._service.loss or "The server has shut down."
        advice = "Send again the requests of this stream that have no reply."
        return RequestError(f"{cause} {advice}", Status.TRY_LATER)

    def _guarded(self, name: str, method: Callable[[Any], Awaitable[Any]]) -> Any:
        async def handle(_: Any, context: Any) -> Any:
            try:
                if name not in _OPEN_METHODS:
                    headers = dict(context.invocation_metadata())
                    self._service.authorize(headers.get("authorization", ""))
                return await method(context)
            except Exception as error:
                text, status = error_for_client(error)
            return await context.abort(grpc.StatusCode[status.grpc], text)

        if name == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)

    def _document(self, name: str, answer: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
        async def method(context: Any) -> bytes:
            data = await self._service.upload(context.read())
            request = parse(getattr(messages, f"{name}Request"), data)
            return getattr(messages, f"{name}Response")(**answer(request)).SerializeToString()

        return method

    async def _infer(self, context: Any) -> bytes:
        service = self._service
        with service.admit() as job:
            data = await service.upload(self._receive(context))
            request = read_request(service, job, parse(messages.ModelInferRequest, data), len(data))
            del data  # the request has its own copy of the tensors
            reply = await service.infer(job, request)
            return response_of(service, request.id, reply.outputs).SerializeToString()

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        limits = self._service.limits
        return asyncio.Semaphore(
            max(_FEWEST_TURNS, limits.max_queue_bytes // limits.max_body_bytes)
        )

    async def _receive(self, context: Any) -> Any:
        """Read few messages at a time, since one can be charged only when all of it has come."""
        async with self._turns:
            reading = asyncio.create_task(context.read())
            try:  # a slow sender goes on, but gives up its turn
                await asyncio.wait([reading], timeout=_TURN_SECONDS)
            except asyncio.CancelledError:
                reading.cancel()
                raise
        return await reading

    async def _stream(self, context: Any) -> None:
        if self._closed:
            raise self._closing_error()
        self._streams.add(stream := Stream(self._service, context))
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)
