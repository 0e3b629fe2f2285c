"""Let a call that is wrong on one rank raise on all.

A layer's call begins by gathering the ranks' reports. A rank that fails before that point still
takes part, and sends its error as its report.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from mindspeed_mm.backends.torch_internals import in_backward

from .context import ParallelContext
from .layer import ParallelLayer
from .partition import Partition
from .replicated import ReplicatedInputs, can_talk

Method = TypeVar("Method", bound=Callable[..., Any])


class InputChecks(Enum):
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
    checks: Callable[[Any, Mapping[str, Any]], InputChecks],
) -> Callable[[Method], Method]:
    """Decorate a layer's method whose first communication is a `ReplicatedInputs.compare`.

    Args:
        checks: given the layer and a call's keywords, says whether the other ranks will gather.
    """

    def decorate(method: Method) -> Method:
        def call(self: ParallelLayer, /, *args: Any, **kwargs: Any) -> Any:
            if not can_talk(self.parallel):
                return method(self, *args, **kwargs)
            history = self.parallel.history
            before = history.gathers
            try:
                return method(self, *args, **kwargs)
            except Exception as error:
                # A partition under a misspelt keyword is still one that the others have.
                silent = any(isinstance(value, Partition) for value in (*args, *kwargs.values()))
                if history.gathers == before and not (silent or in_backward()):
                    _tell_the_others(self, method.__name__, checks(self, kwargs), error)
                raise

        return cast(Method, own_code(call, method))

    return decorate


def _tell_the_others(
    layer: ParallelLayer, method: str, checks: InputChecks, error: Exception
) -> None:
    def fail() -> NoReturn:
        raise error

    if checks is not InputChecks.NEVER:
        layer.parallel.check_usable()
        inputs = replicated_inputs(layer, method)
        inputs.compare(layer.parallel, {}, fail, only_when_due=checks is InputChecks.WHEN_DUE)


# Set inside a model's entry, so that its towers do not compare what it has compared already.
_entered: ContextVar[ParallelContext | None] = ContextVar("entered", default=None)


@contextmanager
def entering_a_model(parallel: ParallelContext) -> Iterator[None]:
    token = _entered.set(parallel)
    try:
        yield
    finally:
        _entered.reset(token)


def inside_a_model(parallel: ParallelContext) -> bool:
    """Say whether a model's entry has compared the inputs from which this call's derive."""
    return _entered.get() is parallel


def own_code(wrapper: Method, method: Callable[..., Any]) -> Method:
    """Make `wrapper` pass for `method`, with a code object of its own.

    torch.compile limits the graphs of each code object, which all wrapped methods would share.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__qualname__.replace(".", "_"))
    return cast(Method, wraps(method)(wrapper))
