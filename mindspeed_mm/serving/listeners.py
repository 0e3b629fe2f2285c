"""The thread on which both transports listen. The model keeps the caller's own thread. Internal."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

import grpc
import uvicorn

from ._grpc import GrpcMethods
from ._http import http_app
from ._service import Service

FLUSH_SECONDS = 10  # for the last replies to leave
TICK_SECONDS = 0.2

_UNLIMITED = 2**31 - 1
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server shares the port in silence
    # gRPC would cancel the calls of a burst before we see them, with no reason and no count.
    "grpc.server.max_pending_requests": _UNLIMITED,
    "grpc.server.max_pending_requests_hard_limit": _UNLIMITED,
    "grpc.server_max_unrequested_time_in_server": 3600,
    # It would also take in megabytes of each call that we have not read, and may refuse.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 64 << 10,
    "grpc.http2.max_frame_size": 1 << 20,  # without the probe, it would stay at 16 KiB
}
_KEEP_ALIVE_SECONDS = 600  # tritonclient does not expect a server to close an idle connection


class Listeners:
    """Bind both ports, and answer on them until `close`, or until `tick` returns False."""

    def __init__(
        self, service: Service, host: str, http_port: int, grpc_port: int, tick: Callable[[], bool]
    ) -> None:
        self._service, self._grpc_port, self._tick = service, grpc_port, tick
        self._socket = _listen(host, http_port)
        address, port = self._socket.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(address).is_loopback
        self._host = f"[{address}]" if ":" in address else address
        self._closing = asyncio.Event()
        bound: Future[int] = Future()
        self._thread = threading.Thread(target=self._run, args=(bound,), daemon=True)
        self._thread.start()
        self.addresses = [f"{self._host}:{port}", f"{self._host}:{bound.result()}"]

    def close(self, seconds: float | None = None) -> None:
        with contextlib.suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(seconds)

    def _run(self, bound: Future[int]) -> None:
        try:
            with self._socket:
                asyncio.run(self._serve(bound))
        except BaseException as error:
            if bound.done():
                raise
            bound.set_exception(error)

    async def _serve(self, bound: Future[int]) -> None:
        self._loop, methods = asyncio.get_running_loop(), GrpcMethods(self._service)
        largest = ("grpc.max_receive_message_length", self._service.limits.max_body_bytes)
        handlers = [methods.handler(), methods.health_handler()]
        rpc = grpc.aio.server(handlers=handlers, options=[*_GRPC_OPTIONS.items(), largest])
        try:
            port = rpc.add_insecure_port(f"{self._host}:{self._grpc_port}")
        except RuntimeError:
            raise _cannot_listen("gRPC", self._host, self._grpc_port, "it is in use") from None
        config = uvicorn.Config(
            http_app(self._service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        http = uvicorn.Server(config)
        await rpc.start()
        serving = asyncio.create_task(http.serve([self._socket]))
        bound.set_result(port)
        while not self._closing.is_set() and self._tick():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closing.wait(), TICK_SECONDS)
        http.should_exit = True
        methods.end_streams()
        await asyncio.gather(serving, rpc.stop(FLUSH_SECONDS))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise _cannot_listen("HTTP", host, port, error.strerror or str(error)) from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _cannot_listen(protocol: str, host: str, port: int, reason: str) -> OSError:
    return OSError(
        f"Cannot listen for {protocol} on {host}:{port}: {reason}. Choose another port, or 0 for "
        "a free one."
    )
