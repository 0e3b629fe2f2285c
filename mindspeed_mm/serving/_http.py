"""The protocol's HTTP routes."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ._errors import RequestError, Status, error_for_client
from ._http_body import Body
from ._http_generate import GenerateCall
from ._http_infer import read_infer, write_infer
from ._jobs import Job
from ._metadata import VERSION, server_metadata
from ._outbox import Outbox
from ._requests import InferRequest
from ._service import Service

_ERROR_HEADERS = {
    Status.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    Status.TRY_LATER: {"Retry-After": "1"},
}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def http_app(service: Service) -> Starlette:
    def route(path: str, answer: Callable[[Request], Awaitable[Any]], method: str = "GET") -> Route:
        async def endpoint(request: Request) -> ASGIApp:
            try:
                # Probes have no token.
                if not path.startswith("/v2/health/"):
                    service.authorize(request.headers.get("Authorization", ""))
                if "name" in request.path_params:
                    service.check_model(**request.path_params)
                return await answer(request)
            except Exception as error:
                return _error_response(error)

        return Route(path, endpoint, methods=[method])

    def document(describe: Callable[[], Any]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(_: Request) -> Response:
            value = describe()
            return PlainTextResponse(value) if isinstance(value, str) else JSONResponse(value)

        return answer

    async def ready(request: Request) -> Response:
        reply: dict[str, Any] = {"name": service.name} if "name" in request.path_params else {}
        reply |= {"ready": service.is_ready} | ({"error": service.stall} if service.stall else {})
        return JSONResponse(reply, 200 if reply["ready"] else 400)

    routes = [
        route("/v2/health/live", document(lambda: {"live": True})),
        route("/v2/health/ready", ready),
        route("/v2", document(server_metadata)),
        route("/v2/models/stats", document(service.statistics)),
        route("/v2/repository/index", document(service.index), "POST"),
        route("/metrics", document(service.metrics)),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            route(f"{model}/infer", partial(_infer, service), "POST"),
            route(f"{model}/generate", partial(_generate, service), "POST"),
            route(f"{model}/generate_stream", partial(_generate_stream, service), "POST"),
            route(model, document(service.model_metadata)),
            route(f"{model}/ready", ready),
            route(f"{model}/config", document(service.model_config)),
            route(f"{model}/stats", document(service.statistics)),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"This server does not answer {request.method} {request.scope['path'][:200]}."
    return JSONResponse({"error": message}, error.status_code, error.headers)


def _error_response(error: Exception) -> Response:
    text, status = error_for_client(error)
    return JSONResponse({"error": text}, status.http, _ERROR_HEADERS.get(status))


@contextlib.asynccontextmanager
async def _accept(service: Service, http: Request) -> AsyncIterator[tuple[Job, Body]]:
    """Read a request's body if there is room for it, and cancel it if its client leaves."""
    left = RequestError("The client has left.", Status.CANCELLED)

    async def read() -> None:
        try:
            async for chunk in http.stream():
                body.add(chunk)
                service.charge(job, len(body.data))
        except ClientDisconnect:
            raise RequestError(str(left), left.status) from None

    async def watch() -> None:
        await http.receive()  # after the body, the only message is that of a disconnect
        job.answer(left)

    with service.admit() as job:
        body = Body(http.headers, service.limits)
        await service.upload(read())
        watcher = asyncio.create_task(watch())
        try:
            yield job, body
        finally:
            watcher.cancel()
            body.data = bytearray()  # it is no longer charged, and a stream may outlast it


def _head(service: Service, request: InferRequest) -> dict[str, Any]:
    head = {"model_name": service.name, "model_version": VERSION}
    return head | ({"id": request.id} if request.id else {})


async def _infer(service: Service, http: Request) -> Response:
    async with _accept(service, http) as (job, body):
        request, binary = read_infer(body)
        reply = await service.infer(job, request)
        content, headers = write_infer(_head(service, request), reply.outputs, binary)
        return Response(content, headers=headers)


def _require_generator(service: Service) -> None:
    if not service.signature.streams:
        raise RequestError(f"The model {service.name!r} does not generate text. Use /infer.")


async def _generate(service: Service, http: Request) -> Response:
    _require_generator(service)
    async with _accept(service, http) as (job, body):
        call = GenerateCall(body, service.signature, stream=False)
        reply = await service.infer(job, call.request)
        (content,) = call.write(_head(service, call.request), reply.outputs)
        return Response(content, media_type="application/json")


async def _generate_stream(service: Service, http: Request) -> ASGIApp:
    _require_generator(service)
    return partial(_send_events, service, http)


async def _send_events(
    service: Service, http: Request, scope: Scope, receive: Receive, send: Send
) -> None:
    """Send the replies as server-sent events. Until the first, an error has a status of its own."""
    started = False

    async def event(data: bytes) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": True}
        )

    def on_drop(reason: RequestError) -> None:
        failures.append(str(reason))
        job.answer(reason)

    failures: list[str] = []
    with contextlib.closing(Outbox(service.memory, event, on_drop)) as outbox:
        try:
            async with _accept(service, http) as (job, body):
                call = GenerateCall(body, service.signature, stream=True)
                async for reply in service.stream(job, call.request):
                    if not started:
                        started = True
                        start = {"type": "http.response.start", "status": 200}
                        await send(start | {"headers": _EVENT_HEADERS})
                    for data in call.write(_head(service, call.request), reply.outputs):
                        outbox.put(data)
        except Exception as error:
            if not started:
                return await _error_response(error)(scope, receive, send)
            failures.append(error_for_client(error)[0])
        await outbox.flush()
    if failures:
        await event(json.dumps({"error": failures[0]}).encode())
    return await send({"type": "http.response.body"})
