"""Test classes for suites that were ported from Megatron or DeepSpeed. Internal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import pytest

from mindspeed_mm.testing.pytest_internals import fixture_name

from ._fixtures import FixtureError
from ._pickling import pack
from .run import DEFAULT_TIMEOUT, run_ranks


class DistributedTest:
    """Each test method of a subclass runs on `world_size` ranks, in a bare process group.

    Fixtures are made once, in pytest's process, and each rank gets a pickled copy of them. What
    they have patched with `monkeypatch` is patched on the ranks too.

    Attributes:
        world_size: the number of ranks, or several numbers to run each test with in turn.
        timeout: seconds after which a test fails with each rank's stack.
    """

    world_size: ClassVar[int | Sequence[int]] = 2
    timeout: ClassVar[float] = DEFAULT_TIMEOUT

    @pytest.fixture(autouse=True)
    def _run_on_ranks(self, request: pytest.FixtureRequest) -> Iterator[None]:
        method = request.node.obj
        sizes = self.world_size if isinstance(self.world_size, Sequence) else [self.world_size]

        @functools.wraps(method)
        def on_ranks(**fixtures: Any) -> None:
            __tracebackhide__ = True
            monkeypatch = request.node.funcargs.get("monkeypatch")
            # Smallest first, so that a job runs all that it has the ranks for before it skips.
            for size in sorted(sizes):
                try:
                    run_ranks(
                        _call, monkeypatch, method, fixtures, world_size=size, timeout=self.timeout
                    )
                except TypeError:
                    _refuse_unpicklable(fixtures)
                    raise

        request.node.obj = on_ranks
        yield
        request.node.obj = method


def _call(monkeypatch: object, method: Callable[..., object], fixtures: dict[str, Any]) -> None:
    """`monkeypatch` has done its work by being unpickled."""
    method(**fixtures)


def _refuse_unpicklable(fixtures: dict[str, Any]) -> None:
    __tracebackhide__ = True
    for name, value in fixtures.items():
        try:
            pack(value)
        except Exception as error:
            if isinstance(error, FixtureError) and fixture_name(value) == name:
                raise
            raise FixtureError(
                f"Each rank gets a pickled copy of the fixture `{name}`, and pickling it failed: "
                f"{str(error).rstrip('.')}. Create that object inside the test instead."
            ) from None


def judge_expression(expression: object) -> None:
    """Raise an `AssertionError` unless `expression` is true.

    It exists for ported tests. A plain `assert` shows more when it fails.
    """
    __tracebackhide__ = True
    if not expression:
        raise AssertionError(f"The expression is {expression!r}.")
