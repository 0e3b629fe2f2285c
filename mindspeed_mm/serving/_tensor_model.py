"""Serve a function from tensors to tensors, in batches of the requests that fit together."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindspeed_mm import backends

from ._errors import RequestError
from ._jobs import Job, Reply
from ._model_signature import Signature
from ._ranks import Ranks
from ._tensors import Array, Arrays, TensorSpec, datatype_of, describe_axes, dims_of, dtype_of, fits
from ._worker import Worker

Inputs = Sequence[TensorSpec | Tensor] | Mapping[str, TensorSpec | Tensor]
Outputs = Sequence[str | TensorSpec] | Mapping[str, TensorSpec]

_PATIENCE = 0.1  # the fraction of a batch's time for which the next may wait to fill


class TensorWorker(Worker):
    def __init__(
        self,
        forward: Callable[..., Any],
        device: torch.device,
        ranks: Ranks,
        *,
        inputs: Inputs,
        outputs: Outputs | None,
        max_batch_size: int,
        batch_delay: float | None,
        check: Callable[[Arrays], Any] | None,
    ) -> None:
        super().__init__()
        self._forward, self._device, self._ranks, self._check = forward, device, ranks, check
        self._max_rows, self.batch_delay = max_batch_size, batch_delay
        self._expected_rows, self._patient_until = 0, 0.0
        given = _named("input", inputs)
        self._inputs = {name: self._spec_of(name, each) for name, each in given.items()}
        if all(spec.optional for spec in self._inputs.values()):
            raise ValueError("The model needs at least one input that is not optional.")
        self.signature = Signature(self._inputs, self._output_specs(given, outputs), max_batch_size)

    # The signature

    def _spec_of(self, name: str, given: Any) -> TensorSpec:
        if isinstance(given, Tensor) and (given.dim() or not self._max_rows):
            return TensorSpec(datatype_of(_to_array(given)), given.shape[bool(self._max_rows) :])
        if not isinstance(given, TensorSpec) or given.datatype == "BYTES":
            raise ValueError(
                f"The input {name!r} is described by {given!r:.80}. Give a TensorSpec of numbers, "
                "or an example tensor with its batch axis."
            )
        return given

    def _output_specs(self, inputs: Mapping[str, Any], outputs: Outputs | None) -> dict[str, Any]:
        given = {} if outputs is None else _named("output", outputs)
        if given and all(isinstance(spec, TensorSpec) for spec in given.values()):
            return given
        results = self._trial_call(inputs)
        names = list(given) or [f"output_{index}" for index in range(len(results))]
        if len(names) != len(results) or not results:
            raise ValueError(f"The model returns {len(results)} tensor(s), but outputs={names}.")
        varies = any(spec.optional or -1 in dims_of(spec) for spec in self._inputs.values())
        shapes = [result.shape[bool(self._max_rows) :] for result in results]
        return {
            name: TensorSpec(datatype_of(result), [-1] * len(shape) if varies else shape)
            for name, result, shape in zip(names, results, shapes, strict=True)
        }

    def _trial_call(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Call the model once, on the examples or on zeros. That also warms it up."""
        rows = min(self._max_rows, 2)
        batch = {}
        for name, spec in self._inputs.items():
            if isinstance(inputs[name], Tensor):
                example = _to_array(inputs[name])
                batch[name] = example[:1].repeat(rows, 0) if rows else example
            elif not spec.optional:
                shape = [axis[0] if isinstance(axis, range) else abs(axis) for axis in spec.shape]
                shape = [rows, *shape] if rows else shape
                batch[name] = np.full(shape, spec.trial_value, dtype_of(spec.datatype))
        try:
            return self._ranks.attempt(lambda batch: self._call(batch, True)[0], batch)
        except RequestError as error:
            shapes = {name: list(array.shape) for name, array in batch.items()}
            raise ValueError(
                f"A trial with inputs of the shapes {shapes} failed. {error} Correct inputs=, or "
                "skip the trial by describing each output with a TensorSpec."
            ) from None

    # Batches

    async def prepare(self, job: Job, inputs: Arrays) -> int:
        if self._check is not None:
            self._check(inputs)
        job.payload = inputs
        return 0

    def step(self) -> None:
        waiting = self.inbox.wait(self.IDLE_SECONDS)
        if waiting and self._max_rows:
            waiting = self._wait_to_fill(waiting[0])
        if jobs := self.inbox.take(self._batch_among(waiting)):
            start = time.monotonic()
            self._run(jobs)
            self._patient_until = time.monotonic() + _PATIENCE * (time.monotonic() - start)

    def _wait_to_fill(self, oldest: Job) -> list[Job]:
        # By default, wait briefly for the clients that were just answered, since they usually ask
        # again. Without that they split into cohorts that take turns, in half-empty batches.
        rows, until = min(self._expected_rows, self._max_rows), self._patient_until
        if self.batch_delay is not None:
            rows, until = self._max_rows, oldest.queued_ns / 1e9 + self.batch_delay
        # A long wait goes in steps, between which the server sees to its ranks.
        left = 0 if self._ranks.liveness.wants_stop else until - time.monotonic()
        jobs = self.inbox.wait(min(left, self.IDLE_SECONDS), lambda jobs: _rows(jobs) >= rows)
        return jobs if _rows(jobs) >= rows or left <= self.IDLE_SECONDS else []

    def _batch_among(self, jobs: list[Job]) -> list[Job]:
        """Return the oldest job, with as many as fit of those that have its shapes."""
        batch = jobs[:1]
        for job in jobs[1:]:
            if _rows(batch) + job.rows <= self._max_rows and _form(job) == _form(batch[0]):
                batch.append(job)
        return batch

    def _run(self, jobs: list[Job]) -> None:
        start = time.monotonic_ns()
        batch = {name: _joined([job.payload[name] for job in jobs]) for name in jobs[0].payload}
        try:
            outputs, began, ended = self._ranks.order(self.execute, batch)
        except RequestError as error:
            if len(jobs) == 1:
                jobs[0].answer(error)
            else:  # find the request that is to blame
                self._run(jobs[: len(jobs) // 2])
                self._run(jobs[len(jobs) // 2 :])
            return
        compute_ns = (began - start, ended - began, time.monotonic_ns() - ended)
        self.statistics.count_batch(_rows(jobs), compute_ns)
        self._expected_rows = _rows(jobs) + _rows(self.inbox.wait(0))
        for job, stop in zip(jobs, itertools.accumulate(job.rows for job in jobs), strict=True):
            rows = slice(stop - job.rows, stop) if self._max_rows else ...
            job.compute_ns = compute_ns
            job.answer(Reply({name: array[rows] for name, array in outputs.items()}, final=True))

    def execute(self, order: Arrays) -> tuple[Arrays, int, int]:
        results, began, ended = self._call(order, self._ranks.is_first)
        return self._checked(results) if self._ranks.is_first else {}, began, ended

    def _call(self, batch: Arrays, keep: bool) -> tuple[list[Array], int, int]:
        """Return the model's outputs if `keep`, and when it began and ended."""
        with torch.inference_mode():
            tensors = {name: _to_tensor(array).to(self._device) for name, array in batch.items()}
            began = time.monotonic_ns()
            result = self._forward(*map(tensors.get, self._inputs))
            backends.synchronize(self._device)
            ended = time.monotonic_ns()
            arrays = [_to_array(tensor) for tensor in _tensors_in(result)] if keep else []
        rows = next(iter(batch.values())).shape[:1]
        if self._max_rows and any(array.shape[:1] != rows for array in arrays):
            raise TypeError(
                f"A batch of {rows[0]} gave outputs of the shapes {[a.shape for a in arrays]}. "
                "Put the batch axis first, or serve with max_batch_size=0."
            )
        return arrays, began, ended

    def _checked(self, results: list[Array]) -> Arrays:
        specs = self.signature.outputs
        if len(results) != len(specs):
            raise TypeError(f"There are {len(results)} output(s), not those of {list(specs)}.")
        for (name, spec), array in zip(specs.items(), results, strict=True):
            # An output may be empty along an axis that varies.
            axes = [range(2**62) if axis == -1 else axis for axis in spec.shape]
            shape = array.shape[bool(self._max_rows) :]
            if datatype_of(array) != spec.datatype or not fits(shape, axes):
                raise TypeError(
                    f"The output {name!r} is {datatype_of(array)} {list(shape)}, not "
                    f"{spec.datatype} {describe_axes(spec.shape)}. Describe it in outputs=."
                )
        return dict(zip(specs, results, strict=True))


def _named(kind: str, given: Any) -> dict[str, Any]:
    """Name what is not named yet. A bare name stands for something still to be found out."""
    if isinstance(given, Mapping):
        return dict(given)
    items = [given] if isinstance(given, str | Tensor | TensorSpec) else list(given)
    named = {x if isinstance(x, str) else f"{kind}_{i}": x for i, x in enumerate(items)}
    if len(named) < len(items):
        raise ValueError(f"The {kind}s' names must differ, but are {items}.")
    return named


def _rows(jobs: list[Job]) -> int:
    return sum(job.rows for job in jobs)


def _form(job: Job) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, array.shape[1:]) for name, array in job.payload.items()]


def _joined(arrays: list[Array]) -> Array:
    """Always a copy, so that a model may write to its inputs."""
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in _tensors_in(part)]
    if not isinstance(result, Tensor | None):
        raise TypeError(f"The model returned a {type(result).__name__}. Return tensors.")
    return [] if result is None else [result]


def _to_tensor(array: Array) -> Tensor:
    if datatype_of(array) == "BF16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().to("cpu", copy=True)  # the model may reuse its buffer
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_of("BF16"))
    return tensor.numpy()
