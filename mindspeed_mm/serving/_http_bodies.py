"""Read and write the bodies of HTTP requests: JSON, binary tensors, and Triton's flat form."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import RequestError, Status
from ._limits import Limits
from ._requests import InferRequest, Input, Signature, few, refuse_parameters
from ._tensors import Arrays, datatype_of, to_bytes, to_values

HEADER_LENGTH = "Inference-Header-Content-Length"

_ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "a bool"}
_REQUIRED: Any = object()


def too_large(what: str, limit: str, limits: Limits) -> RequestError:
    message = f"{what} is larger than {limit}={getattr(limits, limit)}. Send less at a time."
    return RequestError(message, Status.TOO_LARGE)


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
        return _read_json(bytes(view[:length]), self._limits), view[length:]


def _read_json(text: bytes, limits: Limits) -> dict[str, Any]:
    if _depth(text) > limits.max_json_depth:
        raise RequestError(
            f"The JSON is nested deeper than max_json_depth={limits.max_json_depth}."
        )
    try:
        value = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request is not valid JSON: {error}.") from None
    return _typed(value, dict, "The request")


def _depth(text: bytes) -> int:
    """Measure the nesting of JSON without parsing it."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NO_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.where(opens, np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0))


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise RequestError(f"{what} must be {_KINDS[kind]}.")
    return value


def _take(owner: dict[str, Any], key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """Remove a field and return it. Null counts as absent."""
    value = owner.pop(key, None)
    if value is None and default is not _REQUIRED:
        return default
    return _typed(value, kind, f"The field {key!r}")


def read_infer(body: Body) -> tuple[InferRequest, dict[str | None, bool]]:
    """Return the request, and which outputs it wants as bytes. The key None is for all others."""
    message, rest = body.split()
    parameters = _take(message, "parameters", dict, {})
    binary: dict[str | None, bool] = {None: _take(parameters, "binary_data_output", bool, False)}
    inputs, outputs = [], []
    for entry in few("inputs", _take(message, "inputs", list)):
        tensor, rest = _read_input(_typed(entry, dict, "An input"), rest)
        inputs.append(tensor)
    if rest:
        raise RequestError(f"The body ends with {len(rest)} bytes that belong to no input.")
    for entry in few("outputs", _take(message, "outputs", list, [])):
        outputs.append(name := _take(_typed(entry, dict, "An output"), "name", str))
        options = _take(entry, "parameters", dict, {})
        binary[name] = _take(options, "binary_data", bool, binary[None])
        refuse_parameters(f"the output {name!r}", options)
    return InferRequest(inputs, outputs, _take(message, "id", str, ""), parameters), binary


def _read_input(entry: dict[str, Any], rest: memoryview) -> tuple[Input, memoryview]:
    name, datatype = _take(entry, "name", str), _take(entry, "datatype", str)
    shape = [_typed(size, int, "An axis of a shape") for size in _take(entry, "shape", list)]
    options = _take(entry, "parameters", dict, {})
    size = _take(options, "binary_data_size", int, None)
    refuse_parameters(f"the input {name!r}", options)
    values = _take(entry, "data", list, None)
    if (size is None) == (values is None):
        raise RequestError(f"The input {name!r} needs either data or binary_data_size.")
    if size is None:
        return Input(name, datatype, shape, values), rest
    if not 0 <= size <= len(rest):
        raise RequestError(
            f"The input {name!r} has binary_data_size={size}, but {len(rest)} bytes are left."
        )
    return Input(name, datatype, shape, rest[:size]), rest[size:]


def write_infer(
    head: dict[str, Any], outputs: Arrays, binary: Mapping[str | None, bool]
) -> tuple[bytes, dict[str, str]]:
    """Return a reply's body and headers."""
    entries: list[dict[str, Any]] = []
    tails = []
    for name, array in outputs.items():
        entry = {"name": name, "datatype": datatype_of(array), "shape": list(array.shape)}
        if binary.get(name, binary[None]):
            tails.append(to_bytes(array))
            entries.append(entry | {"parameters": {"binary_data_size": len(tails[-1])}})
        else:
            entries.append(entry | {"data": to_values(array)})
    text = json.dumps(head | {"outputs": entries}).encode()
    if not tails:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *tails]), headers


def read_generate(body: Body, signature: Signature, stream: bool) -> InferRequest:
    """Read one prompt whose inputs are fields, at the top or under "parameters"."""
    message, rest = body.split()
    if rest:
        raise RequestError("This route takes JSON alone. Send an image in base64.")
    request_id, parameters = _take(message, "id", str, ""), _take(message, "parameters", dict, {})
    for name in few("fields", message).keys() & few("parameters", parameters).keys():
        raise RequestError(f"The input {name!r} is named twice.")
    given = {name: value for name, value in (message | parameters).items() if value is not None}
    timeout = {"timeout": given.pop("timeout")} if "timeout" in given else {}
    inputs = []
    for name, value in ({"stream": stream} | given).items():
        values = value if isinstance(value, list) else [value]
        if name == "image_input":
            values = [_image_bytes(text) for text in few("images", values)]
        spec = signature.inputs.get(name)
        inputs.append(Input(name, spec.datatype if spec else "", [1, len(values)], values))
    return InferRequest(inputs, id=request_id, parameters=timeout)


def _image_bytes(text: Any) -> bytes:
    try:
        encoded = re.sub(r"^data:image/[\w.+-]+;base64,", "", text)
        return base64.b64decode("".join(encoded.split()), validate=True)
    except (TypeError, ValueError):
        raise RequestError(
            "image_input must be the bytes of an image file in base64. The server opens no path "
            "and fetches no URL."
        ) from None


def write_generate(head: dict[str, Any], outputs: Arrays) -> bytes:
    values = {name: to_values(array) for name, array in outputs.items()}
    single = {name: each[0] for name, each in values.items() if outputs[name].ndim <= 2}
    return json.dumps(head | values | single, ensure_ascii=False).encode(errors="replace")
