"""Let a rank have something done in the process that called `run_ranks`.

A rank may be on another host, where the caller's files are not.

Internal.
"""

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle

from mindspeed_mm.launching.failure import Failure, RankError

T = TypeVar("T")

_caller: Connection | None = None
_lock = threading.Lock()


@dataclass(frozen=True)
class Request:
    call: bytes  # a pickled function of no arguments

    def answer(self) -> bytes | Failure:
        try:
            return cloudpickle.dumps(pickle.loads(self.call)())
        except Exception as error:
            return Failure.of(error)


def in_caller(function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, computed by the caller of `run_ranks`, or here outside of a rank.

    The caller answers one request at a time, so `function` cannot call `run_ranks` itself.
    """
    __tracebackhide__ = True
    if _caller is None:
        return function(*args)
    request = Request(cloudpickle.dumps(partial(function, *args)))
    with _lock:
        _caller.send(request)
        answer = _caller.recv()
    if not isinstance(answer, Failure):
        return pickle.loads(answer)
    cause = RankError(f"The caller of run_ranks failed:\n{answer.traceback}")
    if answer.exception is None:
        raise cause
    raise pickle.loads(answer.exception) from cause


@contextlib.contextmanager
def reaching_caller(connection: Connection) -> Iterator[None]:
    """On a rank, send the requests of `in_caller` over `connection`."""
    global _caller
    _caller = connection
    try:
        yield
    finally:
        _caller = None
