"""Five numbers that stand for a tensor in a recording."""

import statistics
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.seeded import seeded_normal
from mindspeed_mm.testing.comparing.tensors import HUGE, precise

_SAMPLES = (0.17, 0.53, 0.89)  # their relative positions in the flattened tensor


class Fingerprint(NamedTuple):
    """The root mean square, a randomly weighted sum of all elements, and three samples."""

    shape: list[int]
    numbers: list[float]

    @classmethod
    def of(cls, x: Tensor) -> "Fingerprint":
        wide = precise(x).resolve_conj()
        values = (torch.view_as_real(wide) if wide.is_complex() else wide).flatten().numpy()
        if not (count := len(values)):
            return cls(list(x.shape), [0.0] * (2 + len(_SAMPLES)))
        ordinary = np.abs(values) < HUGE
        size = np.sqrt(np.square(np.where(ordinary, values, 0)).mean())
        if not ordinary.all():  # only their positions and signs count
            stand_ins = np.nan_to_num(np.sign(values), nan=2) * 3 * (size or 1)
            values = np.where(ordinary, values, stand_ins)
        checksum = (values * _checksum_weights(count)).sum() / count**0.5
        numbers = (size, checksum, *(values[int(position * count)] for position in _SAMPLES))
        return cls(list(x.shape), [float(number) for number in numbers])

    @property
    def size(self) -> float:
        return self.numbers[0]

    def error(self, expected: "Fingerprint", least_size: float = 0.0) -> float:
        """Return the largest difference, relative to its number plus the root mean square."""
        if self.shape != expected.shape:
            return torch.inf
        scale = max(expected.size, least_size, torch.finfo(torch.float64).tiny)
        pairs = zip(self.numbers, expected.numbers, strict=True)
        return max(abs(ours - theirs) / (abs(theirs) + scale) for ours, theirs in pairs)


def differing(
    actual: Mapping[Location, Fingerprint],
    expected: Mapping[Location, Fingerprint],
    tolerance: float,
) -> dict[Location, str]:
    """Return a complaint for each location that both have, and at which they differ."""
    # A tensor that is zero but for rounding has the errors of its terms.
    least_sizes = {
        kind: statistics.median_high(
            x.size for location, x in expected.items() if location.kind == kind
        )
        / 10
        for kind in {location.kind for location in expected} - {"input", "buffer"}
    }
    complaints = {}
    for location, ours in actual.items():
        if (theirs := expected.get(location)) is None:
            continue
        if ours.shape != theirs.shape:
            complaints[location] = f"{location} has shape {ours.shape}, not {theirs.shape}."
        elif (error := ours.error(theirs, least_sizes.get(location.kind, 0.0))) > tolerance:
            complaints[location] = (
                f"{location} is off by {error:.1e} of its size, where {tolerance:.0e} is allowed."
            )
    return complaints


@lru_cache(maxsize=32)
def _checksum_weights(count: int) -> np.ndarray:
    return seeded_normal("checksum", count).numpy()
