"""Receive the body of an HTTP request within the server's limits."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any

from ._errors import RequestError
from ._json import parse_json, typed
from ._limits import Limits, too_large

HEADER_LENGTH = "Inference-Header-Content-Length"

_ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def read_length(headers: Mapping[str, str], name: str) -> int | None:
    if (text := headers.get(name)) is not None and not re.fullmatch("[0-9]{1,20}", text):
        raise RequestError(f"The header {name} must be a number of bytes, but is {text!r}.")
    return None if text is None else int(text)


class Body:
    """A request's bytes so far. They never pass the limit, however well they were compressed."""

    def __init__(self, headers: Mapping[str, str], limits: Limits) -> None:
        self.data, self._limits, self._received = bytearray(), limits, 0
        encoding = headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", *_ENCODINGS):
            raise RequestError(f"Content-Encoding must be gzip or deflate, not {encoding!r}.")
        self._zlib = zlib.decompressobj(_ENCODINGS[encoding]) if encoding in _ENCODINGS else None
        self.json_length = read_length(headers, HEADER_LENGTH)
        self._check(read_length(headers, "Content-Length") or 0)

    def _check(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            raise too_large("The request", "max_body_bytes", self._limits)
        if (size if self.json_length is None else self.json_length) > self._limits.max_json_bytes:
            raise too_large("The request's JSON", "max_json_bytes", self._limits)

    def add(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._zlib is not None:
            try:
                room = self._limits.max_body_bytes - len(self.data)
                chunk = self._zlib.decompress(chunk, room + 1)
            except zlib.error as error:
                raise RequestError(f"The body cannot be decompressed: {error}.") from None
        self._check(max(self._received, len(self.data) + len(chunk)))
        self.data += chunk

    def split(self) -> tuple[dict[str, Any], memoryview]:
        """Return the JSON, and the bytes that follow it."""
        if self._zlib is not None and (self._zlib.unused_data or not self._zlib.eof):
            raise RequestError("The body cannot be decompressed: it is not one whole stream.")
        length = len(self.data) if self.json_length is None else self.json_length
        if length > len(self.data):
            raise RequestError(
                f"{HEADER_LENGTH} is {length}, but the body has only {len(self.data)} bytes."
            )
        view = memoryview(self.data)
        message = parse_json(bytes(view[:length]), "The request", self._limits)
        return typed(message, dict, "The request"), view[length:]
