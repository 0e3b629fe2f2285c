"""Compare tensors element by element, and say where and by how much they differ."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Difference:
    """`error` is the largest |actual - expected| / (|expected| + scale) of any element."""

    error: float
    complaint: str | None = None


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """Return the tolerance of the coarsest of `dtypes`. Integers alone get none."""
    real = (dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes)
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in real), default=0.0)


def named_tensors(value: object, name: str) -> dict[str, Tensor]:
    """Find the tensors in nested tuples, lists and dicts: "output[0]", "output.logits"."""
    leaves, _ = pytree.tree_flatten_with_path(value)
    return {name + pytree.keystr(path): x for path, x in leaves if isinstance(x, Tensor)}


def typical_size(x: Tensor) -> float:
    """The root mean square of the finite elements."""
    x = _precise(x)
    return x[x.isfinite()].abs().square().mean().sqrt().nan_to_num().item()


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
    actual, expected = _precise(actual).flatten(), _precise(expected).flatten()
    if positions is not None:
        actual = actual[positions]
    if not expected.numel():
        return Difference(0.0)
    allowance = expected.abs() + (typical_size(expected) if scale is None else scale)
    gaps = (actual - expected).abs()
    errors = torch.where(actual == expected, 0.0, gaps / allowance).nan_to_num(torch.inf, torch.inf)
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
        f"where {tolerance * allowance[worst].item():.3g} is allowed.",
    )


def compare_names(actual: Mapping[str, object], expected: Mapping[str, object]) -> list[Difference]:
    missing = [f"{name} is missing." for name in expected if name not in actual]
    extra = [f"{name} is not expected." for name in actual if name not in expected]
    return [Difference(torch.inf, complaint) for complaint in missing + extra]


def assert_no_complaints(heading: str, differences: Iterable[Difference]) -> None:
    __tracebackhide__ = True
    if complaints := [each.complaint for each in differences if each.complaint]:
        raise AssertionError("\n  ".join([heading, *complaints]))


def _precise(x: Tensor) -> Tensor:
    return x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64)
