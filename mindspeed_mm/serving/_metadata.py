"""The protocol's descriptions of a served model, in the field names of both transports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mindspeed_mm import __version__

from ._model_signature import Signature
from ._tensors import TensorSpec, dims_of

VERSION = "1"
_PLATFORM = "mindspeed_mm"


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "generate", "model_configuration", "statistics"]
    return {"name": "mindspeed-mm", "version": __version__, "extensions": extensions}


def model_metadata(model_name: str, signature: Signature) -> dict[str, Any]:
    def describe(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
        batch = [-1] if signature.max_batch_size else []
        return [
            {"name": name, "datatype": spec.datatype, "shape": batch + dims_of(spec)}
            for name, spec in specs.items()
        ]

    return {
        "name": model_name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": describe(signature.inputs),
        "outputs": describe(signature.outputs),
    }


def model_config(
    model_name: str, signature: Signature, batch_delay: float | None
) -> dict[str, Any]:
    def describe(name: str, spec: TensorSpec) -> dict[str, Any]:
        datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
        return {"name": name, "data_type": f"TYPE_{datatype}", "dims": dims_of(spec)}

    config = {
        "name": model_name,
        "platform": _PLATFORM,
        "max_batch_size": signature.max_batch_size,
        "input": [
            describe(name, spec) | {"optional": spec.optional}
            for name, spec in signature.inputs.items()
        ],
        "output": [describe(name, spec) for name, spec in signature.outputs.items()],
        "model_transaction_policy": {"decoupled": signature.streams},
    }
    if signature.max_batch_size:
        delay = round((batch_delay or 0) * 1e6)
        config["dynamic_batching"] = {"max_queue_delay_microseconds": delay}
    return config
