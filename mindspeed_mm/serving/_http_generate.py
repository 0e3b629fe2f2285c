"""The format of the `generate` routes: Triton's flat fields, with KServe's additions."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from mindspeed_mm.inference.conversations import from_base64

from ._encoding import to_values
from ._errors import RequestError
from ._http_body import Body
from ._json import take
from ._model_signature import Signature
from ._requests import InferRequest, Input, limit_entries
from ._tensors import Arrays

_MAX_TOKENS = 20  # KServe's default
_FILES = {"image_input": "an image file", "video_input": "a video file"}
_REASONS = {"eos": "eos_token", "stop": "stop_sequence", "length": "length"}
# What `details` is made from, by the input that asks for it.
_SOURCES = {
    "return_token_ids": ("output_ids", "sequence_length"),
    "return_log_probs": ("output_log_probs", "cum_log_probs"),
}


class GenerateCall:
    """One prompt, whose inputs are fields at the top or under "parameters", and its replies."""

    def __init__(self, body: Body, signature: Signature, stream: bool) -> None:
        self._signature, self._stream = signature, stream
        request_id, given = _read_fields(body)
        timeout = {"timeout": given.pop("timeout")} if "timeout" in given else {}
        self._details = take(given, "details", bool, False)
        self._unasked: list[str] = []
        for flag, outputs in _SOURCES.items() if self._details else ():
            self._unasked += () if take(given, flag, bool, False) else outputs
            given[flag] = True
        fields = {"stream": stream, "max_tokens": _MAX_TOKENS} | given
        inputs = [self._input(name, value) for name, value in fields.items()]
        self.request = InferRequest(inputs, id=request_id, parameters=timeout)

    def _input(self, name: str, value: Any) -> Input:
        if name == "messages" and not isinstance(value, str):
            value = json.dumps(value)
        values = value if isinstance(value, list) else [value]
        if name in _FILES:
            values = [_file_bytes(name, text) for text in limit_entries("files", values)]
        spec = self._signature.inputs.get(name)
        return Input(name, spec.datatype if spec else "", [1, len(values)], values)

    def write(self, head: dict[str, Any], outputs: Arrays) -> list[bytes]:
        """Return the JSON of one reply. A stream with `details` makes an event of each token."""
        values = {name: to_values(array) for name, array in outputs.items()}
        fields = {
            name: each[0] if outputs[name].ndim <= 2 else each
            for name, each in values.items()
            if name not in self._unasked
        }
        objects = self._with_details(fields, values) if self._details else [fields]
        return [json.dumps(head | x, ensure_ascii=False).encode(errors="replace") for x in objects]

    def _with_details(
        self, fields: dict[str, Any], values: dict[str, list[Any]]
    ) -> Iterator[dict[str, Any]]:
        tokens = list(map(self._token, values["output_ids"], values["output_log_probs"]))
        reason = _REASONS.get(fields.get("finish_reason", ""))
        if not self._stream:
            yield fields | {"details": {"finish_reason": reason, "logprobs": tokens}}
            return
        last = tokens.pop() if tokens else None
        for token in tokens:
            yield {"text_output": "", "details": {"finish_reason": None, "token": token}}
        yield fields | {"details": {"finish_reason": reason, "token": last}}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        assert self._signature.describe_token is not None
        text, special = self._signature.describe_token(token)
        return {"id": token, "text": text, "logprob": logprob, "special": special}


def _read_fields(body: Body) -> tuple[str, dict[str, Any]]:
    """Return the request's id, and its other fields under Triton's names."""
    message, rest = body.split()
    if rest:
        raise RequestError("This route takes JSON alone. Send an image in base64.")
    request_id, parameters = take(message, "id", str, ""), take(message, "parameters", dict, {})
    for name in (
        limit_entries("fields", message).keys() & limit_entries("parameters", parameters).keys()
    ):
        raise RequestError(f"The input {name!r} is named twice.")
    given = {name: value for name, value in (message | parameters).items() if value is not None}
    if "stop" in given:
        if "stop_words" in given:
            raise RequestError("stop and stop_words are one input. Give one of them.")
        given["stop_words"] = given.pop("stop")
    return request_id, given


def _file_bytes(name: str, text: Any) -> bytes:
    try:
        return from_base64(text)
    except ValueError:
        raise RequestError(
            f"{name} must be the bytes of {_FILES[name]} in base64. The server opens no path "
            "and fetches no URL."
        ) from None
