"""`Server`: a model on its ranks, with the first of them behind the protocol. Internal."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import nn

from mindspeed_mm import backends
from mindspeed_mm.inference import InferenceEngine
from mindspeed_mm.parallel import ParallelContext, get_parallel_context

from ._errors import log
from ._generator import GeneratorWorker
from ._limits import Limits
from ._ranks import Ranks
from ._service import Service
from ._signals import on_signals
from ._signatures import known_call
from ._supervisor import Supervisor
from ._tensor_model import Inputs, Outputs, TensorWorker
from ._tensors import Arrays
from ._worker import Worker
from .listeners import Listeners
from .token import VARIABLE, find_token

_BATCH_SIZE = 8
_CONGESTION_SECONDS = 0.005
_LAST_ERRORS_SECONDS = 2.0  # for the errors to reach the clients, once a rank is lost


class Server:
    """Serves one model over HTTP and gRPC.

    All ranks of one replica must build it and run it, and the first one listens. `run` serves on
    the calling thread. A `with` block serves in the background, until the first rank leaves it.

    Args:
        model: an `InferenceEngine`, one of our other models, or a module or function that takes
            full tensors by position and returns full tensors. A module is put in eval mode.
        name: the model's name in the protocol's routes.
        inputs: a `TensorSpec` or an example tensor for each argument. A dict names them. In a list
            they are called `input_0`, `input_1` and so on. Our own models need none, or take a list
            of names.
        outputs: a list of names for the returned tensors, which one trial call then describes. Or a
            `TensorSpec` for each, in a list or a dict. The default names are `output_0`, `output_1`
            and so on.
        max_batch_size: the most rows in a batch, 8 by default. With 0, the tensors have no batch
            dim and each request runs alone.
        batch_delay: the seconds that a request may wait for others. By default it is a tenth of the
            last batch's time, and applies only while that batch's clients have not come back.
        check: called with each request's arrays by name, on the first rank. If it raises
            `ValueError`, the request is refused.
        chat: whether an engine's prompts are messages for its chat template.
        host: the address to listen on. "0.0.0.0" means all interfaces.
        http_port: the port for HTTP. 0 takes a free one.
        grpc_port: the port for gRPC. 0 takes a free one.
        token: what clients must send as a bearer token. None means `$MINDSPEED_MM_TOKEN`, if that
            is set.
        limits: how much the server accepts. None means the defaults.
        parallel: the model's context, if the model has no `parallel` and the current one is
            another.

    Attributes:
        http_address: "host:port" of the HTTP transport, as tritonclient takes it.
        grpc_address: the same for gRPC.
    """

    def __init__(
        self,
        model: Any,
        name: str = "model",
        *,
        inputs: Inputs | Sequence[str] | None = None,
        outputs: Outputs | None = None,
        max_batch_size: int | None = None,
        batch_delay: float | None = None,
        check: Callable[[Arrays], Any] | None = None,
        chat: bool = False,
        host: str = "127.0.0.1",
        http_port: int = 8000,
        grpc_port: int = 8001,
        token: str | None = None,
        limits: Limits | None = None,
        parallel: ParallelContext | None = None,
    ) -> None:
        check_address(name, host, http_port, grpc_port)
        self.name, self._limits = name, limits or Limits()
        module = model.model if isinstance(model, InferenceEngine) else model
        self._ranks = Ranks(parallel or getattr(module, "parallel", get_parallel_context()))
        self._listeners: Listeners | None = None
        self._background: Future[None] | None = None
        self._has_run = False
        options = {
            "inputs": inputs,
            "outputs": outputs,
            "max_batch_size": max_batch_size,
            "batch_delay": batch_delay,
            "check": check,
        }
        try:
            self._worker = _worker_for(model, self._ranks, self._limits, chat, options)
            self.http_address, self.grpc_address = self._ranks.from_first(
                lambda: self._listen(host, http_port, grpc_port, find_token(token))
            )
        except Exception:
            self._ranks.close()
            raise

    def _listen(self, host: str, http_port: int, grpc_port: int, token: str | None) -> list[str]:
        self._service = Service(self.name, self._worker, self._limits, token)
        tick = Supervisor(self._service, self._ranks).tick
        self._listeners = Listeners(self._service, host, http_port, grpc_port, tick)
        if token is None and not self._listeners.on_loopback:
            log.warning("Whoever reaches %s can use this server. Set $%s.", host, VARIABLE)
        return self._listeners.addresses

    def run(self) -> None:
        """Serve until SIGTERM, SIGINT or `stop`, and then finish the accepted requests.

        If a rank is lost, the waiting requests get errors and this raises `ConnectionError`. A
        process that is stuck in a collective by then exits with the code 1.
        """
        with on_signals(self.stop):
            if self._ranks.is_first:
                where = f"HTTP at {self.http_address} and gRPC at {self.grpc_address}"
                print(f"Serving {self.name!r} over {where}", flush=True)
            self._serve()

    def stop(self) -> None:
        """Accept no further request. Any thread of any rank may call this."""
        self._ranks.liveness.wants_stop = True
        if self._listeners is not None:
            self._service.accepting = False

    def __enter__(self) -> Server:
        """Start to serve on a background thread."""
        thread = ThreadPoolExecutor(1, "model", backends.select_device, (self._ranks.device,))
        self._background = thread.submit(self._serve)
        thread.shutdown(wait=False)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Wait until the server has ended. The first rank, or an exception, also stops it."""
        assert self._background is not None
        if self._ranks.is_first or kind is not None:
            self.stop()
        self._background.result()

    def _serve(self) -> None:
        if self._has_run:
            raise RuntimeError("This server has run already. Build another.")
        self._has_run = True
        with self._ranks.liveness.watched(self._abandon):
            if self._ranks.is_first:
                self._lead()
            else:
                self._ranks.follow(self._worker.execute)
        if self._listeners is not None:
            self._listeners.close()
        self._worker.close()
        self._ranks.close()

    def _lead(self) -> None:
        service = self._service
        while (service.accepting or not service.is_idle) and service.loss is None:
            if service.memory.is_congested:
                time.sleep(_CONGESTION_SECONDS)
            else:
                self._worker.step()
            self._ranks.keep_alive()
        self._ranks.keep_alive()  # a lost rank also ends the loop
        self._ranks.dismiss()

    def _abandon(self, reason: str) -> None:
        if self._listeners is not None:
            self._service.abandon(reason)
            self._listeners.close(_LAST_ERRORS_SECONDS)


def serve(model: Any, name: str = "model", **options: Any) -> None:
    """Build a `Server`, and run it until SIGTERM or SIGINT. All ranks must call it.

    Args:
        model: what to serve, as for `Server`.
        name: the model's name in the protocol's routes.
        **options: the other arguments of `Server`.
    """
    Server(model, name, **options).run()


def check_address(name: str, host: str, http_port: int, grpc_port: int) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name) or name == "stats":
        raise ValueError(
            f"The name {name!r} cannot stand in the protocol's routes. Choose one of letters, "
            "digits, '_', '.' and '-', other than 'stats'."
        )
    if not host:
        raise ValueError("The host is empty. Give 127.0.0.1, or 0.0.0.0 for all interfaces.")
    for port in (http_port, grpc_port):
        if type(port) is not int or not 0 <= port < 2**16:
            raise ValueError(f"The port {port!r} must be from 1 to 65535, or 0 for a free one.")


def _worker_for(model: Any, ranks: Ranks, limits: Limits, chat: bool, options: dict) -> Worker:
    if isinstance(model, InferenceEngine):
        for name in (name for name, value in options.items() if value is not None):
            raise ValueError(f"{name} is for tensor models, but this is a generator. Leave it out.")
        return GeneratorWorker(model, ranks, limits, chat)
    if chat or not callable(model):
        raise ValueError(
            f"The model is a {type(model).__name__}. Pass an InferenceEngine, or else a module or "
            "a function and no chat=."
        )
    size, delay, device = options["max_batch_size"], options["batch_delay"], ranks.device
    if size is not None and (type(size) is not int or size < 0):
        raise ValueError(f"max_batch_size={size!r} must be a whole number, or 0 for no batches.")
    if delay is not None and not 0 <= delay <= 60:
        raise ValueError(f"batch_delay={delay!r} must be from 0 to 60 seconds.")
    if isinstance(model, nn.Module):
        held = itertools.chain(model.eval().parameters(), model.buffers())
        device = next((tensor.device for tensor in held), device)
    inputs = options["inputs"]
    if inputs is None or (isinstance(inputs, list | tuple) and {*map(type, inputs)} == {str}):
        model, inputs, size = known_call(model, inputs, size)
    options |= {"inputs": inputs, "max_batch_size": _BATCH_SIZE if size is None else size}
    return TensorWorker(model, device, ranks, **options)
