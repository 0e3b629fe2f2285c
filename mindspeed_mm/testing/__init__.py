"""Test layers and models on real ranks. See docs/testing.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindspeed_mm.launching.failure import RankError

    from ._ranks import run_ranks
    from ._replicas import assert_replicas_equal
    from ._test_class import DistributedTest, judge_expression
    from .parity import assert_matches_one_device
    from .pool import preload

__all__ = [
    "DistributedTest",
    "RankError",
    "assert_matches_one_device",
    "assert_replicas_equal",
    "judge_expression",
    "preload",
    "run_ranks",
]

# Imported on first use: pytest loads our plugin in every project of the environment, and those
# should not wait for torch. `run_ranks`, in turn, must work without pytest.
_HOMES = {
    "DistributedTest": "_test_class",
    "RankError": "failure",
    "assert_matches_one_device": "parity",
    "assert_replicas_equal": "_replicas",
    "judge_expression": "_test_class",
    "preload": "pool",
    "run_ranks": "_ranks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
