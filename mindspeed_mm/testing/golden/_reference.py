"""The reference by which `golden.module` judges a layout: its runs on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing.comparing.dtypes import coarsest
from mindspeed_mm.testing.comparing.first_difference import Excess
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.messages import report
from mindspeed_mm.testing.comparing.mixtures import Scores
from mindspeed_mm.testing.comparing.module_call import one_device_like
from mindspeed_mm.testing.comparing.trace import Trace, Tracer
from mindspeed_mm.testing.ranks.caller import in_caller

from ._dtype_watch import Discontinuities
from ._error_limits import FEW_ELEMENTS, MIN_MEASURED, MULTIPLE, Error, ErrorLimits
from ._recording_file import RecordingFile
from ._runs import Case, Float64, Run, Weights
from ._snapshot import dtype_label, take_snapshot

FURTHER_TRIALS = 7


@dataclass(frozen=True)
class Expectation:
    """What the first rank sends to all, once the model has turned out to be unchanged."""

    weights: Weights
    expected: dict[Location, Tensor]
    evaluates: bool
    discontinuities: Discontinuities
    is_coarse: bool  # whether some result has 16 bits
    scores: Scores

    def adapt(self, case: Case) -> Case:
        """Return the case as it must run to give these results."""
        return replace(case, evaluates=self.evaluates, scores=self.scores)


class Reference:
    """Every rank makes one, and only the first rank calls it."""

    def __init__(self, parallel: ParallelContext, case: Case) -> None:
        self._parallel, self._one_device, self._case = parallel, one_device_like(parallel), case
        self._trials = 0

    def prepare(self, file: RecordingFile | None = None) -> Expectation | str:
        """Compare with the recording. Return the text of a failure, or what a layout must give."""
        case, one_device, weights = self._case, self._one_device, self._case.weights()
        # This run comes first, so that a table that the model caches has its usual dtype.
        own, float64 = case.traced(one_device, weights), Float64(case, weights)
        exact = float64.run(Tracer())
        if failure := _not_finite(exact, "float64"):
            return failure
        if exact.scores:
            own = self._run_like(exact, case, weights)
        dtype = dtype_label(case, weights, one_device.params_dtype)
        if file is not None:
            seen = take_snapshot(
                case, float64, exact, own, dtype, one_device.device.type, file.test
            )
            if failure := in_caller(file.failure, seen):
                return failure
        # Each replica has dropout masks of its own, and so has an accelerator's generator.
        if exact.generator is not None and (
            self._parallel.dp_size > 1 or not own.draws_like(exact)
        ):
            self._case = case = replace(case, evaluates=True)
            exact = Float64(case, weights).run(Tracer())
            own = self._run_like(exact, case, weights)
        self._own, self._exact = own, exact
        self._limits = ErrorLimits(own.tensors, exact.tensors, case.tolerance)
        self._weights, coarse = weights, (torch.float16, torch.bfloat16)
        is_coarse = coarsest(x.dtype for x in own.tensors.values()) in coarse
        expectation = Expectation(
            weights, exact.tensors, case.evaluates, float64.discontinuities, is_coarse, exact.scores
        )
        return self._unfit(dtype) or expectation

    def prepare_like(self, other: "Reference") -> bool:
        """Reuse another dtype's float64 run. Return whether one device's error can set limits."""
        self._weights, self._exact = other._weights, other._exact
        try:
            self._own = self._run_like(self._exact, self._case, self._weights)
        except RuntimeError:  # a kernel that takes only 16 bits
            return False
        self._limits = ErrorLimits(self._own.tensors, self._exact.tensors, None)
        return self._unfit("float32") is None

    def verdict(self, by_rank: list[dict[Location, Error]]) -> tuple[int, dict[Location, str]]:
        """Return the first rank that fails, with its complaints."""
        expected, limits = self._exact.tensors, self._limits
        for rank, errors in zip(self._parallel.groups.stage_host.ranks, by_rank, strict=True):
            failed = [s for s, e in errors.items() if s not in expected or limits.excess(s, e) > 1]
            while failed and self._may_be_luck(failed):
                self._add_trial()
                failed = [
                    location for location in failed if limits.excess(location, errors[location]) > 1
                ]
            if failed:
                return rank, {
                    location: limits.complaint(location, errors[location]) for location in failed
                }
        return 0, {}

    def traced(self) -> tuple[Trace, Excess]:
        expected = self._exact.trace.values
        limits = ErrorLimits(self._own.trace.values, expected, self._case.tolerance)
        return self._exact.trace, lambda s, x: limits.excess(s, Error.between(x, expected[s]))

    def _run_like(self, exact: Run, case: Case, weights: Weights) -> Run:
        """Run on one device, with the experts that the float64 run has picked."""
        return replace(case, scores=exact.scores).traced(self._one_device, weights)

    def _may_be_luck(self, failed: list[Location]) -> bool:
        """One run says little about the error of a scalar, so one device gets further trials."""
        expected = self._exact.results
        are_small = all(s in expected and expected[s].tensor.numel() < FEW_ELEMENTS for s in failed)
        return are_small and self._case.tolerance is None and self._trials < FURTHER_TRIALS

    def _add_trial(self) -> None:
        self._trials += 1
        case = self._case.trial(self._trials)
        with torch.random.fork_rng(devices=[]):
            weights = case.weights()
            exact = Float64(case, weights).run(Tracer())
            own = self._run_like(exact, case, weights)
        self._limits.add_trial(own.tensors, exact.tensors)

    def _unfit(self, dtype: str) -> str | None:
        """Say why one device's error cannot set the limits, if any layout would pass them."""
        own, exact, limits = self._own, self._exact, self._limits
        if own.results.keys() != exact.results.keys():
            return f"The module has other outputs or gradients in {dtype} than in float64."
        if failure := _not_finite(own, dtype, exact):
            return failure
        for location, x in own.tensors.items():
            is_measured = x.is_floating_point() and x.numel() >= MIN_MEASURED
            if location.kind == "output" and is_measured and self._case.tolerance is None:
                error, size = limits.own_error(location).norm, limits.size(location).norm
                if MULTIPLE * error > size > 0:
                    cause = "Test fewer blocks or a finer dtype, keep_dtype for inputs that must "
                    cause += "not be rounded, and pass any noise as an input."
                    return (
                        f"Even on one device, {location} in {dtype} is {error / size:.0%} off the "
                        f"float64 run, so no layout can be judged. {cause}"
                    )
        return None


def _not_finite(run: Run, dtype: str, exact: Run | None = None) -> str | None:
    """Report NaN in the results, and infinity where the float64 run has none."""

    def bad_locations(
        ours: Mapping[Location, Tensor], theirs: Mapping[Location, Tensor]
    ) -> list[Location]:
        return [
            location
            for location, x in ours.items()
            if (
                Error.between(x, theirs[location]).norm == torch.inf
                if location in theirs
                else x.isnan().any()
            )
        ]

    if not (failed := bad_locations(run.tensors, {} if exact is None else exact.tensors)):
        return None
    inner = bad_locations(run.trace.values, {} if exact is None else exact.trace.values)
    culprit = run.trace.culprit([*failed, *inner])
    assert culprit is not None
    which = (
        "first module whose output" if culprit.kind == "output" else "last module whose gradient"
    )
    heading = f"The {which} is not finite is {run.trace.describe(culprit.module)}."
    where = f"That is on one device, in {dtype}, with parameters that are drawn from their names."
    return report([heading, where], [f"{location} is not finite." for location in failed])
