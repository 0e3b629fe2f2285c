"""Bring an exception from a rank to the process that started it. Internal."""

import pickle
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import cloudpickle


class RankError(RuntimeError):
    """A rank has died or hung, or has raised an exception that could not be pickled.

    Any other exception of a rank is raised as it is. A `RankError` is then its `__cause__`, and
    holds the rank's traceback.
    """


@dataclass(frozen=True)
class Failure:
    time: float
    traceback: str
    exception: bytes | None  # None if it cannot be pickled
    waited: bool  # whether it only says that another rank did not come
    verdict: str | None  # which one, if the ranks could tell

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        from mindspeed_mm.parallel.mesh import liveness  # the command line imports us before torch

        when = time.monotonic()
        error = liveness.explained(error)
        verdict = str(error) if isinstance(error, liveness.MissingRankError) else None
        frames = error.__traceback__ and error.__traceback__.tb_next  # from below the catcher
        text = "".join(traceback.format_exception(type(error), error, frames))
        return cls(
            when,
            text,
            pickled_exception(error),
            bool(verdict) or liveness.lost_peer(error),
            verdict,
        )


def failures_among(outcomes: Mapping[int, object]) -> dict[int, Failure]:
    return {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, Failure)}


def raise_first_failure(outcomes: Mapping[int, object], world_size: int) -> None:
    """Raise the earliest failure, if any: later ones tend to be its consequences."""
    __tracebackhide__ = True
    failures = failures_among(outcomes)
    if not failures:
        return
    rank, failure = min(failures.items(), key=lambda item: (item[1].waited, item[1].time))
    if failure.waited and (verdict := _who_was_missing(outcomes, world_size)):
        raise RankError(verdict) from RankError(f"Rank {rank} waited here:\n{failure.traceback}")
    others = sorted(failures.keys() - {rank})
    heading = f"Rank {rank} of {world_size} failed" + (f", and then {others}" if others else "")
    cause = RankError(f"{heading}:\n{failure.traceback}")
    if failure.exception is None:
        raise cause
    raise pickle.loads(failure.exception) from cause


def _who_was_missing(outcomes: Mapping[int, object], world_size: int) -> str | None:
    failures = failures_among(outcomes)
    if verdict := next((each.verdict for each in failures.values() if each.verdict), None):
        return verdict
    # Without a context, the ranks keep no track of each other.
    states = [
        f"rank {rank} {'has returned' if rank in outcomes else 'is still running, or paused'}"
        for rank in range(world_size)
        if rank not in failures
    ]
    return f"A collective failed for lack of a rank: {'; '.join(states)}." if states else None


def describe_death(rank: int, exit_code: int) -> str:
    how = f"exit code {exit_code}" if exit_code >= 0 else signal.Signals(-exit_code).name
    return f"Rank {rank} died with {how}."


def pickled_exception(error: BaseException) -> bytes | None:
    """Return None for one that would not come back the same."""
    if pytest := sys.modules.get("pytest"):
        # These cannot be pickled, so the caller raises them anew.
        for outcome in (pytest.skip, pytest.xfail):
            if isinstance(error, outcome.Exception):
                return cloudpickle.dumps(_Call(outcome, error.msg))
    try:
        data = cloudpickle.dumps(error)
        return data if str(pickle.loads(data)) == str(error) else None
    except Exception:
        return None


class _Call:
    """Unpickling this calls `function(argument)`."""

    def __init__(self, function: object, argument: object) -> None:
        self.reduced = (function, (argument,))

    def __reduce__(self) -> tuple:
        return self.reduced
