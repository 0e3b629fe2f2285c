"""Check once that an attention layer has the same structure on all ranks of a replica."""

from __future__ import annotations

from collections.abc import Callable

from mindspeed_mm.parallel import schedule
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same

from ._inputs import Call

_REMEDY = "Override stages and add adapters on all ranks alike. Only hooks may differ."


def compare_structure(
    layer: ParallelLayer, call: Call, overridden: Callable[[], list[str]]
) -> None:
    """Raise on all ranks if they differ in `overridden` stages or in adapters.

    It takes a message between the hosts, in the layer's first call that is large enough to overlap.
    """
    hosts = layer.parallel.groups.replica_host
    if hosts.size == 1 or hosts.backend == "fake" or "_structure_agrees" in layer.__dict__:
        return
    _, batch, width = call.x.shape
    tokens = call.queries.length // call.queries.axes.size
    if not schedule.overlaps(layer.parallel, call.query, tokens * batch * width):
        return
    facts = {
        "list of overridden stages": overridden(),
        "list of adapters": [name for name, _ in layer.named_modules() if name.endswith("adapter")],
    }
    require_same(hosts, gather_results(hosts, lambda: facts), _REMEDY)
    layer.__dict__["_structure_agrees"] = True
