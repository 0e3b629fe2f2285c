"""Turn a collective's bare error into one that names the rank that did not come."""

from __future__ import annotations

from ._monitor import who_is_missing
from ._places import lost_peer, place_of_error


class MissingRankError(RuntimeError):
    """This rank is healthy, and has waited in vain for another."""


def explained(error: BaseException, collective: str = "") -> BaseException:
    """Return the error to raise in place of `error`. Asking the other ranks takes a moment."""
    if lost_peer(error) and (text := who_is_missing(place_of_error(error, collective))):
        replacement = MissingRankError(text).with_traceback(error.__traceback__)
        replacement.__cause__ = error
        return replacement
    return error


def raise_if_rank_is_missing(error: RuntimeError, collective: str = "") -> None:
    """For the `except` clause around a wait, which unlike a `with` block costs nothing."""
    if (replacement := explained(error, collective)) is not error:
        raise replacement.with_traceback(None) from error
