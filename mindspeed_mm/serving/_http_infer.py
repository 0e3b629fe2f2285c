"""The format of the `infer` route: JSON, followed by binary tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ._encoding import to_bytes, to_values
from ._errors import RequestError
from ._http_body import HEADER_LENGTH, Body
from ._json import take, typed
from ._requests import InferRequest, Input, limit_entries, refuse_parameters
from ._tensors import Arrays, datatype_of


def read_infer(body: Body) -> tuple[InferRequest, dict[str | None, bool]]:
    """Return the request, and which outputs it wants as bytes. The key None is for all others."""
    message, rest = body.split()
    parameters = take(message, "parameters", dict, {})
    binary: dict[str | None, bool] = {None: take(parameters, "binary_data_output", bool, False)}
    inputs, outputs = [], []
    for entry in limit_entries("inputs", take(message, "inputs", list)):
        tensor, rest = _read_input(typed(entry, dict, "An input"), rest)
        inputs.append(tensor)
    if rest:
        raise RequestError(f"The body ends with {len(rest)} bytes that belong to no input.")
    for entry in limit_entries("outputs", take(message, "outputs", list, [])):
        outputs.append(name := take(typed(entry, dict, "An output"), "name", str))
        options = take(entry, "parameters", dict, {})
        binary[name] = take(options, "binary_data", bool, binary[None])
        refuse_parameters(f"the output {name!r}", options)
    return InferRequest(inputs, outputs, take(message, "id", str, ""), parameters), binary


def _read_input(entry: dict[str, Any], rest: memoryview) -> tuple[Input, memoryview]:
    name, datatype = take(entry, "name", str), take(entry, "datatype", str)
    shape = [typed(size, int, "An axis of a shape") for size in take(entry, "shape", list)]
    options = take(entry, "parameters", dict, {})
    size = take(options, "binary_data_size", int, None)
    refuse_parameters(f"the input {name!r}", options)
    values = take(entry, "data", list, None)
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
