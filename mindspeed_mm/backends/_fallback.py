"""Tell the user when attention falls back to a slow path."""

import os
import warnings

from .tracing import run_when_traced

_FORBID_VARIABLE = "MINDSPEED_MM_FORBID_FALLBACK"
_forbidden: bool | None = None
_reported: set[str] = set()


class FallbackWarning(UserWarning):
    """Attention runs on the quadratic path, or copies the KV cache in every step."""


class FallbackError(RuntimeError):
    """Attention would run on the quadratic path, and that is forbidden."""


def forbid_fallback(enabled: bool | None = True) -> None:
    """Make a fall to the quadratic path an error in this process.

    False allows it, with a warning. None leaves the choice to MINDSPEED_MM_FORBID_FALLBACK.
    """
    global _forbidden
    _forbidden = enabled


def _is_forbidden() -> bool:
    if _forbidden is not None:
        return _forbidden
    value = os.environ.get(_FORBID_VARIABLE, "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")


@run_when_traced
def report_fallback(reason: str) -> None:
    problem = f"Attention has to hold all Sq x Sk scores in memory, because {reason}."
    if _is_forbidden():
        raise FallbackError(
            f"{problem} Avoid that case, or allow it: call forbid_fallback(False) or unset "
            f"{_FORBID_VARIABLE}."
        )
    warn_once(problem, stacklevel=5)


def warn_once(problem: str, stacklevel: int) -> None:
    """Issue a `FallbackWarning`, unless this process has had it."""
    if problem not in _reported:
        _reported.add(problem)
        message = f"{problem} The result is the same."
        warnings.warn(message, FallbackWarning, stacklevel=stacklevel + 1)
