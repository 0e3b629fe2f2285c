"""The steps of `golden.module`.

The first step compares a float64 run on one device with the recording. The second compares the
layout with that run.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.testing.comparing.dtypes import dtype_name
from mindspeed_mm.testing.comparing.first_difference import find_first_difference
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.messages import report
from mindspeed_mm.testing.comparing.module_call import input_name
from mindspeed_mm.testing.comparing.objects import from_all_ranks, from_first_rank, to_first_rank
from mindspeed_mm.testing.comparing.trace import Tracer
from mindspeed_mm.testing.ranks.caller import in_caller
from mindspeed_mm.testing.ranks.run import run_ranks

from ._dtype_watch import Discontinuities
from ._error_limits import Error
from ._recording_file import RecordingFile
from ._reference import FURTHER_TRIALS, Expectation, Reference
from ._runs import Case, Run
from ._snapshot import with_recorded_inputs

_DRAWS = (
    "The module draws random numbers. Only mindspeed_mm's Dropout draws the same in every layout: "
    "use it, set attention_dropout=0, or return module.eval() from build."
)


def check_module(
    case: Case, file: RecordingFile, layout: Mapping[str, Any], monkeypatch: Any
) -> Any:
    __tracebackhide__ = True
    _check_options(case)
    _warn_of_rounded_counts(case)
    case = with_recorded_inputs(case, in_caller(file.inputs))
    if layout:
        failure, output = run_ranks(_check_patched, monkeypatch, case, file, **layout)[0]
    else:
        parallel = get_parallel_context()
        if type(parallel) is not ParallelContext:  # none is current
            parallel = ParallelContext.single_device(backends.select_device())
        failure, output = _check(parallel, case, file)
    if failure is not None:
        raise AssertionError(failure)
    return output


def _check_options(case: Case) -> None:
    if case.dtype not in (None, torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            f"dtype={case.dtype!r} must be torch.float64, float32, float16, bfloat16 or None."
        )
    for name, value in (("perturb", case.perturb), ("tolerance", case.tolerance or 0)):
        if not 0 <= value < torch.inf:
            raise ValueError(f"{name}={value} must be a finite number of 0 or more.")


def _warn_of_rounded_counts(case: Case) -> None:
    for key in [key for key in case.inputs if key not in case.keep_dtype]:
        for name, x in case.tensors(case.inputs[key], input_name(key)).items():
            if _is_count(x) and len(lost := x[x.to(case.dtype) != x]):
                warnings.warn(
                    f"{name} holds whole numbers, and {case.dtype} rounds {lost[0].item():g} to "
                    f"{lost[0].to(case.dtype).item():g}. Pass keep_dtype=[{key!r}].",
                    stacklevel=4,
                )


def _is_count(x: Tensor) -> bool:
    """Timesteps and positions, but no mask."""
    return x.is_floating_point() and bool(((x >= 0) & (x < 2**24) & (x == x.round())).all())


def _check_patched(
    parallel: ParallelContext, monkeypatch: Any, case: Case, file: RecordingFile
) -> tuple[str | None, Any]:
    """`monkeypatch` has done its work by being unpickled."""
    __tracebackhide__ = True
    return _check(parallel, case, file)


@torch.enable_grad()
def _check(parallel: ParallelContext, case: Case, file: RecordingFile) -> tuple[str | None, Any]:
    """Return the text of a failure, or else the output. A collective."""
    __tracebackhide__ = True
    if case.dtype == torch.float64 and not backends.supports_float64(parallel.device):
        raise ValueError(f"{parallel.device.type} has no float64. Pass dtype=torch.float32.")
    with torch.random.fork_rng(devices=[]):
        reference = Reference(parallel, case)
        expectation = from_first_rank(parallel, lambda: reference.prepare(file))
        if isinstance(expectation, str):
            return expectation, None
        case = expectation.adapt(case)
        # The rounding of 16 bits would hide a fault of a few percent that only a layout has.
        if expectation.is_coarse and case.tolerance is None and parallel.groups.stage.size > 1:
            sharp = replace(case, dtype=torch.float32)
            second = Reference(parallel, sharp)
            is_fit = from_first_rank(parallel, lambda: second.prepare_like(reference))
            if is_fit and (failure := _check_layout(parallel, sharp, expectation, second)[0]):
                return failure, None
        return _check_layout(parallel, case, expectation, reference)


def _check_layout(
    parallel: ParallelContext, case: Case, expectation: Expectation, reference: Reference
) -> tuple[str | None, Any]:
    """Compare the layout with the float64 run. A collective."""

    def attempt(tracer: Tracer | None) -> tuple[Run, int, dict[Location, str]]:
        run = case.run(parallel, expectation.weights, tracer)
        return run, *_verdict(parallel, reference, expectation, run)

    run, rank, complaints = attempt(None)
    if not complaints or _is_due_to_discontinuity(
        parallel, case, expectation.discontinuities, run, complaints
    ):
        return None, run.output
    headings = find_first_difference(
        parallel, lambda tracer: list(attempt(tracer)[2]), reference.traced
    )
    headings += [] if run.generator is None else [_DRAWS]
    dtype = "" if case.dtype is None else f" in {dtype_name(case.dtype)}"
    headings.append(f"Rank {rank} of {parallel}{dtype} differs from the float64 run on one device.")
    return report(headings, list(complaints.values())), None


def _verdict(
    parallel: ParallelContext, reference: Reference, expectation: Expectation, run: Run
) -> tuple[int, dict[Location, str]]:
    """Return the first rank that fails, with its complaints. A collective."""
    errors = dict.fromkeys([*expectation.expected, *run.results], Error(torch.inf, torch.inf))
    for location, held in run.results.items():
        if location in expectation.expected:
            errors[location] = Error.between(
                held.tensor, held.local_part(expectation.expected[location])
            )
    by_rank = to_first_rank(parallel, errors)
    return from_first_rank(parallel, lambda: reference.verdict(by_rank))


def _is_due_to_discontinuity(
    parallel: ParallelContext,
    case: Case,
    discontinuities: Discontinuities,
    run: Run,
    failed: Collection[Location],
) -> bool:
    """Rounding may switch a ReLU in the layout alone. A fault shows with other weights as well."""
    has_outputs = any(location.kind == "output" for location in failed)
    if discontinuities == "nothing" or (discontinuities == "gradients" and has_outputs):
        return False
    is_finite = all(run.results[s].tensor.isfinite().all() for s in failed if s in run.results)
    if case.tolerance is not None or not all(from_all_ranks(parallel, is_finite).values()):
        return False
    for trial in map(case.trial, range(1, 1 + FURTHER_TRIALS)):
        reference = Reference(parallel, trial)
        expectation = from_first_rank(parallel, reference.prepare)
        if isinstance(expectation, Expectation):
            again = expectation.adapt(trial).run(parallel, expectation.weights)
            _, complaints = _verdict(parallel, reference, expectation, again)
            if not complaints:
                return True
    return False
