"""The frequencies of rotary positions, with their scaling for longer texts.

They are Python floats: double precision, on no device, and untouched by `model.to(dtype)`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Frequencies(NamedTuple):
    """The angle per position of each pair of features, and the length of the turned vector."""

    frequencies: list[float]
    magnitude: float = 1.0


def rotary_frequencies(
    width: int, theta: float, scaling: Mapping[str, Any] | None = None
) -> Frequencies:
    """Return the `width // 2` frequencies. `scaling` is spelled as in transformers' configs."""
    options = {key: value for key, value in (scaling or {}).items() if value is not None}
    older_spelling = options.pop("type", "default")
    kind = options.pop("rope_type", older_spelling)
    if kind not in _SCALINGS:
        raise ValueError(f"rope_type={kind!r} is not implemented. Use one of {list(_SCALINGS)}.")
    plain = [theta ** (-i / width) for i in range(0, width, 2)]
    try:
        inspect.signature(_SCALINGS[kind]).bind(plain, theta, **options)
    except TypeError as error:
        raise ValueError(f"rope_type={kind!r} cannot take {options}: {error}.") from None
    if options.get("factor", 1) <= 0:
        raise ValueError(f"The rotary scaling factor {options['factor']} must be positive.")
    return _SCALINGS[kind](plain, theta, **options)


def _default(plain: list[float], theta: float, /) -> Frequencies:
    return Frequencies(plain)


def _linear(plain: list[float], theta: float, /, factor: float) -> Frequencies:
    return Frequencies([frequency / factor for frequency in plain])


def _llama3(
    plain: list[float],
    theta: float,
    /,
    factor: float,
    low_freq_factor: float,
    high_freq_factor: float,
    original_max_position_embeddings: int,
) -> Frequencies:
    """Slow down the pairs that made few turns over the context of pretraining."""
    turns = [frequency * original_max_position_embeddings / math.tau for frequency in plain]
    slowed = [1 - _ramp(count, low_freq_factor, high_freq_factor) for count in turns]
    return Frequencies(_blend(plain, slowed, factor))


def _yarn(
    plain: list[float],
    theta: float,
    /,
    factor: float,
    original_max_position_embeddings: int,
    attention_factor: float | None = None,
    beta_fast: float = 32,
    beta_slow: float = 1,
    mscale: float = 0,
    mscale_all_dim: float = 0,
    truncate: bool = True,
) -> Frequencies:
    """As `_llama3`, with a ramp over the pairs' indices, and sharper attention."""
    first, last = (
        len(plain) * math.log(original_max_position_embeddings / (math.tau * turns), theta)
        for turns in (beta_fast, beta_slow)
    )
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = [_ramp(index, first, last) for index in range(len(plain))]
    if attention_factor is None:
        growth = 0.1 * math.log(max(factor, 1))
        above, below = (mscale, mscale_all_dim) if mscale and mscale_all_dim else (1, 0)
        attention_factor = (1 + above * growth) / (1 + below * growth)
    return Frequencies(_blend(plain, slowed, factor), attention_factor)


def _ramp(x: float, start: float, stop: float) -> float:
    return float(x > start) if start == stop else min(max((x - start) / (stop - start), 0), 1)


def _blend(plain: list[float], slowed: list[float], factor: float) -> list[float]:
    return [f * (1 - part + part / factor) for f, part in zip(plain, slowed, strict=True)]


_SCALINGS: dict[str, Callable[..., Frequencies]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
