"""A model's signature, against which each request is checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ._encoding import from_bytes, from_values
from ._errors import RequestError, Status
from ._limits import Limits
from ._requests import InferRequest, Input
from ._tensors import Array, Arrays, TensorSpec, describe_axes, fits


@dataclass(frozen=True)
class Signature:
    """What a model takes and returns. As in Triton, `max_batch_size=0` means no batch axis."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    max_batch_size: int
    streams: bool = False
    describe_token: Callable[[int], tuple[str, bool]] | None = None  # its text, and if special

    def read(self, request: InferRequest, limits: Limits) -> Arrays:
        """Check names, datatypes and shapes, and only then decode the inputs."""
        _check_names("input", (each.name for each in request.inputs), self.inputs)
        _check_names("output", request.outputs, self.outputs)
        given = {each.name: each for each in request.inputs}
        for name, spec in self.inputs.items():
            if name in given:
                self._check(given[name], spec, limits)
            elif not spec.optional:
                raise RequestError(f"The input {name!r} is missing.")
        if self.max_batch_size and len({each.shape[0] for each in given.values()}) > 1:
            rows = {name: each.shape[0] for name, each in given.items()}
            raise RequestError(f"The inputs must have the same batch size, but have {rows}.")
        return {name: _decode(given[name]) for name in self.inputs if name in given}

    def _check(self, given: Input, spec: TensorSpec, limits: Limits) -> None:
        name, shape = given.name, given.shape
        if given.datatype != spec.datatype:
            raise RequestError(
                f"The input {name!r} has the datatype {given.datatype!r}, but must be "
                f"{spec.datatype}."
            )
        batch = [range(1, self.max_batch_size + 1)] if self.max_batch_size else []
        if not fits(shape, axes := [*batch, *spec.shape]):
            raise RequestError(
                f"The input {name!r} has the shape {list(shape[:32])}, but must be "
                f"{describe_axes(axes)}."
            )
        if math.prod(filter(None, shape)) > limits.max_elements:
            raise RequestError(
                f"The input {name!r} has the shape {list(shape)}, which is more than "
                f"max_elements={limits.max_elements}. Send a smaller one.",
                Status.TOO_LARGE,
            )


def _decode(given: Input) -> Array:
    if isinstance(given.data, memoryview):
        return from_bytes(given.name, given.datatype, given.shape, given.data)
    return from_values(given.name, given.datatype, given.shape, given.data)


def _check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    seen = set()
    for name in names:
        if name not in known:
            raise RequestError(f"There is no {kind} {name!r}. The model has {', '.join(known)}.")
        if name in seen:
            raise RequestError(f"The {kind} {name!r} is named twice.")
        seen.add(name)
