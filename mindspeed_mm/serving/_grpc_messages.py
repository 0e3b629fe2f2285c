"""The format of inference requests over gRPC, in tritonclient's messages."""

from __future__ import annotations

from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from ._encoding import to_bytes
from ._errors import RequestError
from ._jobs import Job
from ._metadata import VERSION
from ._requests import InferRequest, Input, limit_entries, refuse_parameters
from ._service import Service
from ._tensors import Arrays, datatype_of

EMPTY_FINAL = "triton_enable_empty_final_response"

_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint"),
}


def parse(kind: Any, data: Any) -> Any:
    if data is grpc.aio.EOF:  # also when gRPC itself has refused the message for its size
        raise RequestError("The call has no message.")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"The message is not a {kind.__name__}.") from None


def parameters_of(message: Any) -> dict[str, Any]:
    return {
        name: getattr(value, value.WhichOneof("parameter_choice") or "bool_param")
        for name, value in limit_entries("parameters", message.parameters).items()
    }


def read_request(service: Service, job: Job, message: Any, size: int) -> InferRequest:
    """Charge a message of `size` bytes to its job, and return what it asks for."""
    service.check_model(message.model_name, message.model_version)
    service.charge(job, size)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError(
            f"There are {len(message.inputs)} inputs, but {len(raw)} raw_input_contents."
        )
    for tensor in (
        *limit_entries("inputs", message.inputs),
        *limit_entries("outputs", message.outputs),
    ):
        refuse_parameters(repr(tensor.name), tensor.parameters)
    inputs = [_input(x, raw[i] if raw else None) for i, x in enumerate(message.inputs)]
    parameters = {k: v for k, v in parameters_of(message).items() if k != EMPTY_FINAL}
    return InferRequest(inputs, [x.name for x in message.outputs], message.id, parameters)


def _input(tensor: Any, raw: bytes | None) -> Input:
    if raw is None:
        field = f"{_CONTENTS.get(tensor.datatype, tensor.datatype.lower())}_contents"
        known = field in tensor.contents.DESCRIPTOR.fields_by_name
        data = getattr(tensor.contents, field) if known else []
    elif tensor.contents.ListFields():
        raise RequestError(f"The input {tensor.name!r} has both contents and raw_input_contents.")
    else:
        data = memoryview(raw)
    return Input(tensor.name, tensor.datatype, tensor.shape, data)


def response_of(service: Service, request_id: str, outputs: Arrays) -> Any:
    response = messages.ModelInferResponse(
        model_name=service.name, model_version=VERSION, id=request_id
    )
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        response.raw_output_contents.append(to_bytes(array))
    return response
