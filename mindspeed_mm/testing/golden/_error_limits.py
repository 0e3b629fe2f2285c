"""How far the results of a layout may be from those of the float64 run."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.testing.comparing.dtypes import coarsest, tolerance_for
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.tensors import HUGE, gradient_scales, precise, typical_size

MULTIPLE = 4  # of one device's own error
PEAK_MULTIPLE = 8  # the same for the worst element, which varies more
FEW_ELEMENTS = 256  # with fewer, one device may have a small error by luck
MIN_MEASURED = 32  # an output of fewer elements may be near zero by chance

_STANDS_FOR_INFINITY = 1e4  # float16 has no more than 65504


class Error(NamedTuple):
    """The size of a difference. The peak shows a fault in one token of thousands."""

    norm: float
    peak: float

    @classmethod
    def between(cls, actual: Tensor, expected: Tensor) -> "Error":
        if actual.shape != expected.shape:
            return cls(torch.inf, torch.inf)
        actual, expected = precise(actual), precise(expected)
        gaps = (actual - expected).abs()
        if not (ordinary := expected.abs() < HUGE).all():
            alike = (actual * expected.sgn()).real >= _STANDS_FOR_INFINITY
            gaps = gaps.masked_fill(~ordinary & (alike | (actual.isnan() & expected.isnan())), 0)
        gaps = gaps.nan_to_num(torch.inf, torch.inf)
        return cls(gaps.norm().item(), gaps.max().item() if gaps.numel() else 0.0)

    def at_least(self, other: "Error") -> "Error":
        return Error(max(self.norm, other.norm), max(self.peak, other.peak))


class ErrorLimits:
    """Judges errors by those of one device, or by a relative `tolerance` if there is one."""

    def __init__(
        self,
        own: Mapping[Location, Tensor],
        expected: Mapping[Location, Tensor],
        tolerance: float | None,
    ) -> None:
        self._own, self._expected, self._tolerance = own, expected, tolerance
        self._further: dict[Location, Error] = {}
        parameters = (location for location in expected if location.kind == "parameter gradient")
        self._scales = gradient_scales(
            {location: typical_size(expected[location]) for location in parameters}
        )

    def own_error(self, location: Location) -> Error:
        """Return one device's error, which counts as at least one rounding."""
        own, size = self._own[location], self.size(location)
        dtype = coarsest([own.dtype])
        unit = max(torch.finfo(dtype).eps / 2, tolerance_for([torch.float64]) / MULTIPLE)
        error = Error.between(own, self._expected[location])
        error = error.at_least(Error(unit * size.norm, unit * size.peak))
        return error.at_least(self._further.get(location, error))

    def size(self, location: Location) -> Error:
        x = precise(self._expected[location])
        size = Error.between(x.where(x.abs() < HUGE, 0), torch.zeros_like(x))
        scale = self._scales.get(location, 0.0)
        return size.at_least(Error(scale * x.numel() ** 0.5, scale))

    def add_trial(
        self, own: Mapping[Location, Tensor], expected: Mapping[Location, Tensor]
    ) -> None:
        """Take in one device's errors with other weights, for tensors of few elements."""
        for location, x in expected.items():
            if x.numel() < FEW_ELEMENTS and location in own:
                error = Error.between(own[location], x)
                if error.norm < torch.inf:
                    self._further[location] = error.at_least(self._further.get(location, error))

    def limit(self, location: Location) -> Error:
        if self._tolerance is not None:
            size = self.size(location)
            return Error(self._tolerance * size.norm, self._tolerance * size.peak)
        own = self.own_error(location)
        return Error(MULTIPLE * own.norm, PEAK_MULTIPLE * own.peak)

    def excess(self, location: Location, error: Error) -> float:
        """Return the error over its limit: more than 1 fails."""
        if location not in self._own:
            return 0.0
        if error.norm == torch.inf:
            return torch.inf
        tiny = torch.finfo(torch.float64).tiny
        return max(
            e / max(limit, tiny) for e, limit in zip(error, self.limit(location), strict=True)
        )

    def complaint(self, location: Location, error: Error) -> str:
        if error.norm == torch.inf:
            return f"{location} is missing, has another shape, or is not finite."
        size, limit, own = self.size(location), self.limit(location), self.own_error(location)
        part = 0 if error.norm > limit.norm else 1
        found, allowed, own_part = (e[part] / (size[part] or 1) for e in (error, limit, own))
        return (
            f"{location} is off by {found:.1e} of its {('norm', 'largest element')[part]}, where "
            f"one device is off by {own_part:.1e} and {allowed:.1e} is allowed."
        )
