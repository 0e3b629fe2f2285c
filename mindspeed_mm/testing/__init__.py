"""Test modules on real ranks. See docs/testing.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindspeed_mm.launching.failure import RankError

    from .comparing.parity import assert_matches_one_device
    from .comparing.replicas import assert_replicas_equal
    from .comparing.untouched import assert_matches_untouched
    from .ranks.megatron_style import DistributedTest, judge_expression
    from .ranks.pool import preload
    from .ranks.run import run_ranks

__all__ = [
    "DistributedTest",
    "RankError",
    "assert_matches_one_device",
    "assert_matches_untouched",
    "assert_replicas_equal",
    "judge_expression",
    "preload",
    "run_ranks",
]

# Imported on first use: pytest loads our plugin in every project of the environment, and those
# should not wait for torch. `run_ranks`, in turn, must work without pytest.
_MODULE_OF = {
    "DistributedTest": ".ranks.megatron_style",
    "RankError": "mindspeed_mm.launching.failure",
    "assert_matches_one_device": ".comparing.parity",
    "assert_matches_untouched": ".comparing.untouched",
    "assert_replicas_equal": ".comparing.replicas",
    "judge_expression": ".ranks.megatron_style",
    "preload": ".ranks.pool",
    "run_ranks": ".ranks.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
