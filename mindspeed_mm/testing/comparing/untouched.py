"""Compare a parallelized stock model with its untouched copy. Internal."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm import stock
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.random import (
    RandomStates,
    branch_random_state,
    get_current_random_state,
    set_random_seed,
)
from mindspeed_mm.testing.ranks.run import run_ranks

from .dtypes import coarsest
from .locations import Location
from .messages import report
from .nested import map_tensors, named_tensors
from .objects import from_all_ranks
from .parity import noise_like, parity_tolerance
from .tensors import Difference, compare, compare_names, gradient_scales, typical_size


def assert_matches_untouched(
    build: Callable[[], nn.Module],
    inputs: Any,
    *,
    blocks: Callable[[nn.Module], Iterable[nn.Module]] | None = None,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    tolerance: float | None = None,
    **layout: Any,
) -> stock.Report:
    """Fail unless `parallelize` leaves a stock model's outputs and all its gradients unchanged.

    Give a layout, such as `cp=3`, and the ranks are started for you. Without one, all ranks of the
    current context must call it. The gradients of the inputs and of the parameters are compared
    after a backward pass from a random upstream gradient. The model runs in eval mode, since our
    dropout has other masks than torch's.

    Args:
        build: a function of no arguments that returns the model. Each rank calls it twice, with one
            seed.
        inputs: the full inputs: a tensor, a tuple of arguments, or a dict by keyword. Each call of
            the model gets a deep copy. It may also be a function that makes them.
        blocks: a function from the model to the `blocks` of `parallelize`.
        dim: the `dim` of `parallelize`.
        dtype: the dtype to cast the model and the floating-point inputs to. None leaves them.
        tolerance: the allowed error, relative to an element's size plus its tensor's root mean
            square. The default suits the dtype: 1e-10 for float64, and 5e-5 for float32.
        **layout: `cp`, `dp` and any other keyword of `run_ranks` but `world_size`.

    Returns:
        The first rank's `stock.report`, in which you can check that no block gathers.

    Raises:
        AssertionError: if anything differs on any rank.
    """
    __tracebackhide__ = True
    arguments = build, inputs, blocks, dim, dtype, tolerance
    if layout:
        return run_ranks(_check, *arguments, **layout)[0]
    if get_parallel_context().mesh is None:
        raise ValueError(
            "There is no layout to compare with one device. Pass one, such as cp=3, or call this "
            "on ranks, after initialize_model_parallel."
        )
    return _check(get_parallel_context(), *arguments)


def _check(
    parallel: ParallelContext,
    build: Callable[[], nn.Module],
    inputs: Any,
    blocks: Callable[[nn.Module], Iterable[nn.Module]] | None,
    dim: int | None,
    dtype: torch.dtype | None,
    tolerance: float | None,
) -> stock.Report:
    __tracebackhide__ = True
    with branch_random_state(RandomStates({"check": get_current_random_state()}), "check"):
        untouched, model = (_built(build, parallel, dtype) for _ in range(2))
        stock.parallelize(model, blocks=blocks and blocks(model), dim=dim, parallel=parallel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", stock.ReplicationWarning)  # the report has them all
            arguments = partial(_arguments, inputs, parallel, dtype)
            expected, actual = (_Pass(each, *arguments()) for each in (untouched, model))
            differences = _differences(actual, expected, parallel, tolerance)
            args, kwargs = arguments()
            summary = stock.report(model, *args, **kwargs)
    mine = [each.complaint for each in differences if each.complaint]
    for rank, complaints in from_all_ranks(parallel, mine).items():
        if complaints:
            heading = f"On rank {rank} of {parallel}, the model differs from its untouched copy."
            raise AssertionError(report([heading], complaints))
    return summary


def _built(
    build: Callable[[], nn.Module], parallel: ParallelContext, dtype: torch.dtype | None
) -> nn.Module:
    set_random_seed(0)
    model = build().to(parallel.device).eval()
    for x in (*model.parameters(), *model.buffers()):
        x.data = _cast(x.data, dtype)  # `model.to` would make a complex table real
    return model


def _cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype) if dtype is not None and x.is_floating_point() else x


def _arguments(
    inputs: Any, parallel: ParallelContext, dtype: torch.dtype | None
) -> tuple[tuple, dict[str, Any]]:
    set_random_seed(1)
    inputs = inputs() if callable(inputs) else copy.deepcopy(inputs)
    inputs = map_tensors(lambda _, x: _cast(x.detach().to(parallel.device), dtype), inputs, "")
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return inputs if isinstance(inputs, tuple) else (inputs,), {}


class _Pass:
    """One model's forward pass, from inputs of its own."""

    @torch.enable_grad()
    def __init__(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.model, self.leaves = model, dict[str, Tensor]()

        def differentiable(name: object, x: Any) -> Any:
            # A kernel has no gradient for an additive mask.
            if not (isinstance(x, Tensor) and x.is_floating_point()) or "mask" in str(name):
                return x
            self.leaves[str(name)] = x.requires_grad_()
            return x.clone()  # the model may edit it in place

        args = tuple(differentiable(*each) for each in enumerate(args))
        result = model(*args, **{name: differentiable(name, x) for name, x in kwargs.items()})
        self.outputs = stock.replicate(named_tensors(result, "output", objects=True))

    @torch.enable_grad()
    def backward(self) -> None:
        generator = torch.Generator().manual_seed(3)  # all ones could hide slices out of order
        outputs = [x for x in self.outputs.values() if x.requires_grad]
        torch.autograd.backward(outputs, [noise_like(x, generator) for x in outputs])


def _differences(
    actual: _Pass, expected: _Pass, parallel: ParallelContext, tolerance: float | None
) -> list[Difference]:
    if tolerance is None:
        tensors = (*expected.outputs.values(), *expected.model.parameters())
        tolerance = parity_tolerance([coarsest(x.dtype for x in tensors)])
    differences = compare_names(actual.outputs, expected.outputs) or [
        compare(name, actual.outputs[name], x, tolerance) for name, x in expected.outputs.items()
    ]
    if any(from_all_ranks(parallel, any(each.complaint for each in differences)).values()):
        return differences
    expected.backward()
    actual.backward()
    parallel.reduce_gradients(actual.model)
    wanted, found = _gradients(expected), _gradients(actual)
    scales = gradient_scales(
        {at: typical_size(x) for at, x in wanted.items() if at.kind == "parameter gradient"}
    )
    return differences + [
        compare(str(at), found[at], x, tolerance, scale=scales.get(at)) for at, x in wanted.items()
    ]


def _gradients(run: _Pass) -> dict[Location, Tensor]:
    tensors = {Location("input gradient", "", name): x for name, x in run.leaves.items()}
    for name, x in run.model.named_parameters():
        tensors[Location.of_member("parameter gradient", name)] = x
    return {at: torch.zeros_like(x) if x.grad is None else x.grad for at, x in tensors.items()}
