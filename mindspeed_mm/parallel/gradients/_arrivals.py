"""When a backward pass will finish each gradient, read from its graph before it runs.

NCCL and HCCL can deadlock unless all ranks start their collectives in one order, over all groups.
A bucket of gradients is a collective that starts when its last gradient arrives. So each of them
must arrive between the same two collectives of the layers, on every rank that those join. One
that only some ranks compute does not.

Autograd runs the newest node first, and a parameter's own node as soon as it can.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import (
    find_tensors,
    function_of,
    sequence_number,
    set_sequence_number,
)
from mindspeed_mm.parallel.mesh.group import Group

from .reduction import host_maximum

_FIRST, _LAST = 2**64 - 1, 0  # sequence numbers


class Arrival(NamedTuple):
    node: Node  # adds the gradient to the parameter's `grad`
    nodes_before: int
    collectives_before: int  # at most


def arrivals_of(outputs: Any) -> dict[Tensor, Arrival]:
    """Return the arrival of each leaf of the graph. Reentrant checkpoints hide theirs."""
    unvisited: list[Any] = [output.grad_fn for output in find_tensors(outputs)]
    children: dict[Any, list[Any]] = {}
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in children:
            children[node] = [child for child, _ in node.next_functions]
            unvisited += children[node]
    arrivals, collectives = {}, 0
    for index, node in enumerate(sorted(children, key=sequence_number, reverse=True)):
        collectives += _may_communicate(node)
        for child in children[node]:
            if hasattr(child, "variable"):
                arrivals[child.variable] = Arrival(child, index, collectives)
    return arrivals


def _may_communicate(node: Node) -> bool:
    """Any `autograd.Function` may, a user's or a compiled one too, unless it only computes."""
    function = function_of(node)
    if function is None or getattr(function, "only_computes", False):
        return False
    return not function.__module__.startswith(backends.__name__)


def in_step(arrivals: Sequence[Arrival | None], hosts: Group) -> list[bool]:
    """Say which gradients arrive at one point on all ranks, or on none of them. A collective."""
    points = [-1 if arrival is None else arrival.collectives_before for arrival in arrivals]
    extremes = host_maximum([[point, -point] for point in points], hosts)
    return [latest == -minus_earliest for latest, minus_earliest in extremes]


def keep_in_step(hosts: Group, wrapper: Any, _: Any, outputs: Any) -> None:
    """A forward hook for DDP: if gradients would arrive out of step, let all of them come last."""
    if not wrapper.require_forward_param_sync:  # DDP will not reduce this pass
        return
    found = arrivals_of(outputs)
    arrivals = [found.get(parameter) for parameter in wrapper.parameters()]
    turn = _FIRST if all(in_step(arrivals, hosts)) else _LAST
    for arrival in filter(None, arrivals):
        set_sequence_number(arrival.node, turn)
