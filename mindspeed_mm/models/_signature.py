"""The tensors that a server takes for a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Input:
    """One tensor of a request.

    Args:
        shape: without the batch axis, if the signature is batched. An axis is a size, a `range` of
            sizes, or -1 for any.
        datatype: the protocol's name, such as "FP32" or "INT64".
        cast: whether to convert it to the model's dtype. Timesteps and positions should not be.
        optional: whether a request may leave it out. The model then gets None.
    """

    shape: Sequence[int | range]
    datatype: str = "FP32"
    _: KW_ONLY
    cast: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    """How the server calls a model. The reply has its output tensors, with floats in float32.

    Args:
        inputs: by the keywords of `forward`. Clients call them input_0, input_1 and so on, in this
            order, unless the server is given other names.
        batched: whether requests may be joined along a first axis. If not, each runs alone.
        prepare: maps a request's tensors to the keywords of `forward`, if those differ.
    """

    inputs: Mapping[str, Input]
    _: KW_ONLY
    batched: bool = True
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] = dict
