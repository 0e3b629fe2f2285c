"""Read from a profiler trace whether a step really overlapped, or really recomputed.

A layer that cannot overlap runs without, and gives the same numbers.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile

from mindspeed_mm.backends.torch_internals import event_names
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing.comparing.tensors import Difference

from .check import complain_unless

_COLLECTIVE = re.compile(r"mindspeed_mm::(\w+)[\w.]*\.(start|wait)")
_COMPUTATION = re.compile(r"aten::(mm|addmm_?|bmm)|(aten|npu)::\w*attention\w*")


@contextmanager
def tracing() -> Iterator[list[str]]:
    """Yield a list that, after the block, names what the host started in it, in order."""
    names: list[str] = []
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop is logged
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield names
    names += event_names(profiler)


def collectives_to_overlap(parallel: ParallelContext) -> list[str]:
    groups = parallel.groups
    kinds = {"gather": groups.tp, "reduce_scatter": groups.tp}
    kinds |= {"ulysses": groups.ulysses, "ring": groups.ring}
    return [name for name, group in kinds.items() if group.size > 1]


def missing_overlap(
    parallel: ParallelContext, direction: str, trace: list[str]
) -> list[Difference]:
    in_flight: Counter[str] = Counter()
    overlapped: set[str] = set()
    for name in trace:
        if match := _COLLECTIVE.fullmatch(name):
            in_flight[match[1]] += 1 if match[2] == "start" else -1
        elif _COMPUTATION.fullmatch(name):
            overlapped.update(+in_flight)
    missing = [name for name in collectives_to_overlap(parallel) if name not in overlapped]
    return complain_unless(
        not missing,
        f"In the {direction} pass, nothing was computed while a collective of the kinds "
        f"{missing} was in flight.",
    )
