"""Test classes in the style of Megatron's and DeepSpeed's suites."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pytest

from ._ranks import DEFAULT_TIMEOUT, run_ranks


class DistributedTest:
    """Each test method of a subclass runs on `world_size` ranks, in a bare process group.

    Fixtures are made once, in pytest's process, and each rank gets a pickled copy of them.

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
            for size in sizes:
                call = functools.partial(method, **fixtures)
                run_ranks(call, world_size=size, timeout=self.timeout)

        request.node.obj = on_ranks
        yield
        request.node.obj = method


def judge_expression(expression: object) -> None:
    """Fail unless `expression` is true. For ported tests; a plain `assert` says more."""
    __tracebackhide__ = True
    if not expression:
        raise AssertionError(f"The expression is {expression!r}.")
