"""The real torch_npu without an NPU, over a CANN that only counts. See docs/accelerators.md.

def step(parallel):
    x = torch.empty(49_152, 1024, device=parallel.device)
    with counting() as counts:
        dist.all_reduce(x, group=parallel.tp_pg)
    return counts

assert run_dry(step, tp=2)[0].collectives == ["HcclAllReduce"]
"""

from ._counts import Call, Counts, counting, mark, open_communicators, supplying
from ._integers import real_integers
from ._ranks import dry_environment, run_dry

__all__ = [
    "Call",
    "Counts",
    "counting",
    "dry_environment",
    "mark",
    "open_communicators",
    "real_integers",
    "run_dry",
    "supplying",
]
