"""Compare a module in a parallel layout with its own results on one device. Internal."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.testing.ranks.run import run_ranks

from .dtypes import tolerance_for
from .first_difference import Excess, find_first_difference
from .locations import Location
from .messages import report
from .mixtures import break_ties_like, noting_scores
from .module_call import Inputs, Key, LocalTensor, ModuleCall, Pass, ShardDim, one_device_like
from .objects import from_all_ranks
from .tensors import Difference, compare, compare_names, gradient_scales, typical_size
from .trace import Trace, Tracer


def assert_matches_one_device(
    build: Callable[[], nn.Module],
    inputs: Inputs,
    sequence_dims: int | Mapping[Key, ShardDim] | None = None,
    *,
    output_dims: ShardDim | list[ShardDim] | Literal["same"] = "same",
    constants: Collection[Key] = (),
    dtype: torch.dtype | None = None,
    keep_dtype: Collection[Key] = (),
    perturb: float = 0.0,
    tolerance: float | None = None,
    **layout: Any,
) -> Any:
    """Fail unless a module's outputs and all its gradients are those of one device.

    Give a layout, such as `tp=2, cp=4`, and the ranks are started for you. Without one, all ranks
    of the current context must call it. The gradients of the inputs and of the parameters are
    compared after a backward pass from a random upstream gradient.

    Args:
        build: a function of no arguments that returns the module. It is called for one device and
            for the layout, each time with that context current. The sharded module then loads the
            weights of the other.
        inputs: the full inputs, the same on every rank: a tensor, a tuple of arguments, or a dict
            by keyword or position. They are sharded for you.
        sequence_dims: the inputs that the module takes sharded, each with its sequence dim. With
            `{"x": 0}`, a full `[s, b, d]` arrives as `parallel.split_sequence(x, 0)` returns it.
            `{"table": (0, "cp")}` shards over CP alone, to `[s/cp, ...]`. A number is the dim of
            the first input. All other inputs are replicated.
        output_dims: the dim along which the output tensors are sharded, in the same notation, or a
            list with an entry for each. None means replicated. By default they are sharded like
            the first entry of `sequence_dims`.
        constants: floating-point inputs that take no gradient, such as an additive mask. Name them
            by keyword or position.
        dtype: the dtype to cast the module and the floating-point inputs to. None leaves them.
        keep_dtype: inputs that `dtype` must not round, such as a timestep.
        perturb: the size of noise to add to all parameters, since zeros and ones can hide faults.
        tolerance: the allowed error, relative to an element's size plus its tensor's root mean
            square. The default suits the dtype: 1e-10 for float64, and 5e-5 for float32.
        **layout: `tp`, `cp`, `dp`, `ep` and any other keyword of `run_ranks` but `world_size`.

    Returns:
        The sharded module's output, gathered to its full size, on the CPU.

    Raises:
        AssertionError: if anything differs. It names the first module whose output differs, or
            else the last module whose gradient does.
    """
    __tracebackhide__ = True
    check = Parity.of(
        build,
        inputs,
        sequence_dims,
        output_dims,
        layout,
        constants=constants,
        dtype=dtype,
        keep_dtype=keep_dtype,
        perturb=perturb,
        tolerance=tolerance,
    )
    if layout:
        return run_ranks(_assert_parity, check, **layout)[0]
    if get_parallel_context().mesh is None:
        raise ValueError(
            "There is no layout to compare with one device. Pass one, such as tp=2, cp=2, or call "
            "this on ranks, after initialize_model_parallel."
        )
    return _assert_parity(get_parallel_context(), check)


def _assert_parity(parallel: ParallelContext, check: "Parity") -> Any:
    __tracebackhide__ = True
    output, differences = check.run(parallel)
    # A copy may be wrong on one rank only. Every rank reports it, so that none goes on alone.
    mine = [each.complaint for each in differences if each.complaint]
    for rank, complaints in from_all_ranks(parallel, mine).items():
        if complaints:
            heading = f"Rank {rank} of {parallel} differs from one device."
            raise AssertionError(
                report([*check.find_first_difference(parallel), heading], complaints)
            )
    return check.on_cpu(output)


def parity_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """In 16 bits the tolerance is a few roundings, and here both sides have theirs."""
    return max((tolerance_for([d]) * (2 if d.itemsize == 2 else 1) for d in dtypes), default=0.0)


@dataclass(frozen=True)
class Parity(ModuleCall):
    """The comparison behind `assert_matches_one_device`, which explains the fields."""

    @torch.enable_grad()
    def run(
        self, parallel: ParallelContext, tracer: Tracer | None = None
    ) -> tuple[Any, list[Difference]]:
        """Return the sharded module's full output, and what this rank finds to differ."""
        one_device = one_device_like(parallel)
        with torch.random.fork_rng(devices=[]):
            full, sharded = self._perturbed(self.module(one_device)), self.module(parallel)
        sharded.load_state_dict(full.state_dict())
        with nullcontext() if tracer is None else tracer.watching(sharded):
            with torch.random.fork_rng(devices=[]):
                with noting_scores(full) as scores:
                    expected = self.forward(one_device, full)
                break_ties_like(scores, sharded)
                actual = self.forward(parallel, sharded)
            return actual.output, self._differences(actual, expected)

    def find_first_difference(self, parallel: ParallelContext) -> list[str]:
        """After a failure, name the module at which it begins. A collective."""

        def rerun(tracer: Tracer) -> list[Location]:
            return [d.location for d in self.run(parallel, tracer)[1] if d.complaint and d.location]

        return find_first_difference(
            parallel, rerun, partial(self._traced, one_device_like(parallel))
        )

    @torch.enable_grad()
    def _traced(self, one_device: ParallelContext) -> tuple[Trace, Excess]:
        tracer = Tracer()
        with torch.random.fork_rng(devices=[]):
            full = self._perturbed(self.module(one_device))
            with tracer.watching(full):
                expected = self.forward(one_device, full)
                _backward(expected)
        tolerance = max(self._tolerance(expected), torch.finfo(torch.float64).tiny)

        def excess(location: Location, x: Tensor) -> float:
            return compare("", x, tracer.trace.values[location], torch.inf).error / tolerance

        return tracer.trace, excess

    @torch.no_grad()
    def _perturbed(self, module: nn.Module) -> nn.Module:
        generator = torch.Generator().manual_seed(1)
        for parameter in module.parameters() if self.perturb else ():
            parameter.add_(noise_like(parameter, generator), alpha=self.perturb)
        return module

    def _tolerance(self, expected: Pass) -> float:
        if self.tolerance is not None:
            return self.tolerance
        tensors = (*expected.outputs.values(), *expected.module.parameters())
        return parity_tolerance(tensor.dtype for tensor in tensors)

    def _differences(self, actual: Pass, expected: Pass) -> list[Difference]:
        tolerance = self._tolerance(expected)
        differences = compare_names(actual.outputs, expected.outputs) or [
            _compare_at(
                Location("output", "", name), LocalTensor(actual.outputs[name]), output, tolerance
            )
            for name, output in expected.outputs.items()
        ]
        shapes = [{k: x.shape for k, x in run.outputs.items()} for run in (actual, expected)]
        if not all(from_all_ranks(actual.parallel, shapes[0] == shapes[1]).values()):
            return differences
        wanted = {location: held.tensor for location, held in _backward(expected).items()}
        found = _backward(actual)
        scales = gradient_scales(
            {s: typical_size(x) for s, x in wanted.items() if s.kind == "parameter gradient"}
        )
        for location, full in wanted.items():
            loosest = tolerance
            if location.kind == "input gradient":
                loosest = max(tolerance, parity_tolerance([full.dtype]))
            held = found.get(location, LocalTensor(torch.zeros_like(full)))
            differences.append(_compare_at(location, held, full, loosest, scales.get(location)))
        thawed = (
            location
            for location in found
            if location not in wanted and found[location].tensor.any()
        )
        return differences + [Difference(torch.inf, f"{s} is not expected.", s) for s in thawed]


def _compare_at(
    location: Location,
    held: LocalTensor,
    full: Tensor,
    tolerance: float,
    scale: float | None = None,
) -> Difference:
    label = str(location) if held.shard is None else f"{location}, in this rank's shard"
    difference = compare(label, held.tensor, held.local_part(full), tolerance, scale=scale)
    return replace(difference, location=location)


def noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(x.shape, generator=generator, dtype=torch.float32, device="cpu").to(x)


def _backward(run: Pass) -> dict[Location, LocalTensor]:
    generator = torch.Generator().manual_seed(3)  # all ones could hide shards out of order
    return run.backward(lambda _, x: noise_like(x, generator))
