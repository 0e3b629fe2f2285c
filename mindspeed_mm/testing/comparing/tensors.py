"""Compare two tensors element by element. Internal."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .locations import Location
from .messages import report

HUGE = 1e30  # from here on a value stands for infinity, as `finfo.min` does in a mask


@dataclass(frozen=True)
class Difference:
    """`error` is the largest |actual - expected| / (|expected| + scale) of any element."""

    error: float
    complaint: str | None = None
    location: Location | None = None


def typical_size(x: Tensor) -> float:
    """The root mean square of the finite elements."""
    x = precise(x)
    return x[x.isfinite()].abs().square().mean().sqrt().nan_to_num().item()


def gradient_scales(sizes: Mapping[Location, float]) -> dict[Location, float]:
    """From the typical sizes of parameters' gradients, return those that errors are judged by.

    Some gradients are zero but for rounding: a key's bias, for one, since a softmax ignores it.
    So the parameters of one module share a scale, which is no less than a tenth of the largest.
    """
    by_module: dict[str, float] = {}
    for location, size in sizes.items():
        by_module[location.module] = max(by_module.get(location.module, 0.0), size)
    floor = max(by_module.values(), default=0.0) / 10
    return {location: max(by_module[location.module], floor) for location in sizes}


def compare(
    name: str,
    actual: Tensor,
    expected: Tensor,
    tolerance: float,
    *,
    scale: float | None = None,
    positions: Tensor | None = None,
) -> Difference:
    """Check that |actual - expected| <= tolerance * (|expected| + scale) everywhere.

    Args:
        scale: by default the typical size of `expected`. An element that is near zero because
            its terms cancel carries their rounding errors, and cannot be judged by its own size.
        positions: flat indices into `actual`, if `expected` holds only those elements.
    """
    shape = actual.shape
    if positions is None and shape != expected.shape:
        return Difference(torch.inf, f"{name} has shape {list(shape)}, not {list(expected.shape)}.")
    if not (expected.is_floating_point() or expected.is_complex()):
        tolerance = 0.0
    actual, expected = precise(actual).flatten(), precise(expected).flatten()
    if positions is not None:
        actual = actual[positions]
    if not expected.numel():
        return Difference(0.0)
    limits = expected.abs() + (typical_size(expected) if scale is None else scale)
    gaps = (actual - expected).abs()
    errors = torch.where(actual == expected, 0.0, gaps / limits).nan_to_num(torch.inf, torch.inf)
    worst = int(errors.argmax())
    error = errors[worst].item()
    if error <= tolerance:
        return Difference(error)
    flat_index = torch.tensor(worst) if positions is None else positions[worst]
    index = [int(i) for i in torch.unravel_index(flat_index, shape)] if shape else []
    return Difference(
        error,
        f"{name}: {int((errors > tolerance).sum())} of {len(errors)} elements differ. "
        f"The worst, at {index}, is {actual[worst].item():.9g} instead of "
        f"{expected[worst].item():.9g}: off by {gaps[worst].item():.3g}, "
        f"where {tolerance * limits[worst].item():.3g} is allowed.",
    )


def compare_names(actual: Mapping[str, object], expected: Mapping[str, object]) -> list[Difference]:
    missing = [f"{name} is missing." for name in expected if name not in actual]
    extra = [f"{name} is not expected." for name in actual if name not in expected]
    return [Difference(torch.inf, complaint) for complaint in missing + extra]


def assert_no_complaints(heading: str, differences: Iterable[Difference]) -> None:
    __tracebackhide__ = True
    if complaints := [each.complaint for each in differences if each.complaint]:
        raise AssertionError(report([heading], complaints))


def precise(x: Tensor) -> Tensor:
    return x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64)
