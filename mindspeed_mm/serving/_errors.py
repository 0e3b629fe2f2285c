"""Why a request gets no result, in terms that both transports can express."""

import logging
from enum import Enum

log = logging.getLogger(__package__)

_LONGEST_MESSAGE = 600  # gRPC sends it in a header, where a character may take 12 of 8192 bytes


class Status(Enum):
    """An HTTP code, and the name of a gRPC code."""

    INVALID = (400, "INVALID_ARGUMENT")
    UNAUTHENTICATED = (401, "UNAUTHENTICATED")
    NOT_FOUND = (404, "NOT_FOUND")
    TOO_SLOW = (408, "DEADLINE_EXCEEDED")
    TOO_LARGE = (413, "RESOURCE_EXHAUSTED")
    CANCELLED = (499, "CANCELLED")
    FAILED = (500, "INTERNAL")
    TRY_LATER = (503, "UNAVAILABLE")

    def __init__(self, http: int, grpc: str) -> None:
        self.http, self.grpc = http, grpc


class RequestError(Exception):
    """What a client is told in place of a result."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        if len(message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]} ... {message[-half:]}"
        super().__init__(message.encode(errors="replace").decode())
        self.status = status


def error_for_client(error: Exception) -> tuple[str, Status]:
    """Return what the client is told. To keep the error itself would keep the request in memory.

    Anything but a `RequestError` is the server's own fault, and goes to its log.
    """
    if isinstance(error, RequestError):
        return str(error), error.status
    log.error("A request failed in the server.", exc_info=error)
    return f"The server failed with {type(error).__name__}.", Status.FAILED
