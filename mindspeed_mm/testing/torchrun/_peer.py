"""Requests from rank 0 to another of torchrun's processes."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from mindspeed_mm.launching.failure import Failure, RankError

ANSWER_TIMEOUT = 60.0


class Peer:
    """Rank 0's connection to another of torchrun's processes, which answers each request."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self._connection = connection
        self._unanswered = 0
        self._name = f"rank {rank}"
        self._loss: str | None = None

    def ask(self, request: str, *arguments: object) -> None:
        self._transfer(self._connection.send, (request, arguments))
        self._unanswered += 1

    def answer(self, timeout: float | None = ANSWER_TIMEOUT) -> Any:
        """Return the answer to the last request. Earlier ones may have been interrupted."""
        answer = None
        while self._unanswered or self._loss:
            if not self._loss and not self._connection.poll(timeout):
                self._lose(f"it gave no answer in {timeout:g} s")
            answer = self._transfer(self._connection.recv)
            self._unanswered -= 1
        if isinstance(answer, Failure):
            raise RankError(f"The process of {self._name} failed:\n{answer.traceback}")
        return answer

    def close(self) -> None:
        self._lose("it was dismissed")

    def _transfer(self, method: Callable[..., Any], *arguments: object) -> Any:
        if not self._loss:
            try:
                return method(*arguments)
            except (EOFError, OSError):
                self._lose("its process has ended, or its host is out of reach")
            except BaseException:
                self._lose("a message to it was interrupted")
                raise
        raise RankError(f"The job has lost {self._name}: {self._loss}. See torchrun's log there.")

    def _lose(self, cause: str) -> None:
        self._loss = self._loss or cause
        self._connection.close()
