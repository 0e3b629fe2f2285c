"""Let a call that is wrong on one rank raise on all, through the survey that the call begins with.

A rank that fails before that survey still takes part in it, and sends its error as its report.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from .consistency.history import history_of
from .layer import ParallelLayer
from .partition import Partition
from .replicated import ReplicatedInputs, can_talk, is_recomputing

Method = TypeVar("Method", bound=Callable[..., Any])


class Surveys(Enum):
    """Which of a layer's calls without a partition begin with a message between the hosts."""

    NEVER = auto()
    WHEN_DUE = auto()  # those that compare the elements of their inputs
    ALWAYS = auto()


def replicated_inputs(layer: ParallelLayer, method: str = "forward") -> ReplicatedInputs:
    """Return what compares the inputs of a layer's method. Each has a schedule of its own."""
    by_method = layer.__dict__.setdefault("_inputs_by_method", {})
    if method not in by_method:
        by_method[method] = ReplicatedInputs()
    return by_method[method]


def raises_on_all_ranks(
    surveys: Callable[[Any, Mapping[str, Any]], Surveys],
) -> Callable[[Method], Method]:
    """Decorate a layer's method whose first communication is a `ReplicatedInputs.survey`.

    Args:
        surveys: given the layer and a call's keywords, says whether the other ranks will survey.
    """

    def decorate(method: Method) -> Method:
        def call(self: ParallelLayer, /, *args: Any, **kwargs: Any) -> Any:
            if not can_talk(self.parallel):
                return method(self, *args, **kwargs)
            history = history_of(self.parallel)
            before = history.surveys
            try:
                return method(self, *args, **kwargs)
            except Exception as error:
                # A partition under a misspelt keyword is still one that the others have.
                silent = any(isinstance(value, Partition) for value in (*args, *kwargs.values()))
                if history.surveys == before and not (silent or is_recomputing()):
                    _tell_the_others(self, method.__name__, surveys(self, kwargs), error)
                raise

        # torch.compile limits the graphs of each code object, which all layers would share.
        call.__code__ = call.__code__.replace(co_name=method.__qualname__.replace(".", "_"))
        return cast(Method, wraps(method)(call))

    return decorate


def _tell_the_others(layer: ParallelLayer, method: str, surveys: Surveys, error: Exception) -> None:
    def fail() -> NoReturn:
        raise error

    if surveys is not Surveys.NEVER:
        layer.parallel.check_usable()
        inputs = replicated_inputs(layer, method)
        inputs.survey(layer.parallel, {}, fail, only_when_due=surveys is Surveys.WHEN_DUE)
