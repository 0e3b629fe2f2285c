"""Tell the user when an operation falls back to a slow path."""

import os
import warnings

from .tracing import run_when_traced

_FORBID_VARIABLE = "MINDSPEED_MM_FORBID_FALLBACK"
_forbidden: bool | None = None
_reported: set[str] = set()


class FallbackWarning(UserWarning):
    """An operation takes a slow path, with the same result.

    Attention either holds all `sq x sk` scores in memory, or copies the KV cache in every step of
    generation. A grouped matmul on an accelerator runs one matmul for each expert. A process warns
    once for each reason.
    """


class FallbackError(RuntimeError):
    """Attention or a grouped matmul needs a slow path, which `forbid_fallback` has forbidden."""


def forbid_fallback(enabled: bool | None = True) -> None:
    """Make attention and grouped matmuls raise `FallbackError` where they have no fused kernel.

    The setting holds for this process.

    Args:
        enabled: True raises. False only warns. None leaves the choice to the environment variable
            `MINDSPEED_MM_FORBID_FALLBACK`, as before the first call.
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
    _raise_if_forbidden(problem)
    warn_once(problem, stacklevel=5)


@run_when_traced
def report_loop(reason: str, may_raise: bool = True) -> None:
    problem = f"A grouped matmul has to run one matmul for each expert, because {reason}."
    if may_raise:
        _raise_if_forbidden(problem)
    warn_once(problem, stacklevel=4)


def _raise_if_forbidden(problem: str) -> None:
    if _is_forbidden():
        raise FallbackError(
            f"{problem} Avoid that case, or allow it: call forbid_fallback(False) or unset "
            f"{_FORBID_VARIABLE}."
        )


def warn_once(problem: str, stacklevel: int) -> None:
    """Issue a `FallbackWarning`, unless this process has had it."""
    if problem not in _reported:
        _reported.add(problem)
        message = f"{problem} The result is the same."
        warnings.warn(message, FallbackWarning, stacklevel=stacklevel + 1)
