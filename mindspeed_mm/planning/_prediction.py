"""From the trace of a micro-batch to the cost of a training step.

Those need no trace. They follow from the traced shards, so one trace serves any DP, with and
without FSDP.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ._trace import Parameters, Trace, trace
from ._workload import Workload
from .cluster import Cluster
from .layout import Layout, count_communicators, ranks_along, tied_ranks

_FLOAT32 = 4
_STATE_BYTES = 4 * _FLOAT32  # a weight, its gradient and AdamW's two moments
_OPTIMIZER_BYTES = 7 * _FLOAT32  # it reads those four, and writes three


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a training step is expected to cost on one device. Nothing here was measured.

    Attributes:
        samples: those of all replicas in a step.
        waiting_seconds: the part of the step in which communication is not hidden.
        activation_bytes: the peak of all tensors other than weights and what belongs to them.
        state_bytes: weights, gradients, optimizer state and FSDP's gathered copies.
        communicator_bytes: the collective library's buffers, which torch does not report.
        fits: whether the three leave a tenth of the device's memory free.
        sent_bytes: in a step, by group; "weights" is FSDP and the reduction of gradients.
            "ep" is the tokens' way to their experts and back, if the load is even.
    """

    layout: Layout
    samples: int
    step_seconds: float
    waiting_seconds: float
    activation_bytes: int
    state_bytes: int
    communicator_bytes: int = 0
    fits: bool
    sent_bytes: dict[str, int]

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.step_seconds

    @property
    def memory_bytes(self) -> int:
        return self.activation_bytes + self.state_bytes + self.communicator_bytes


def predict(workload: Workload, cluster: Cluster, layout: Layout, *, rank: int = 0) -> Prediction:
    """Predict a step in one layout. Rank 0 has the largest share of any uneven sharding."""
    if (needed := layout.ranks) != cluster.devices:
        raise ValueError(
            f"tp={layout.tp} x cp={layout.cp} x dp={layout.dp} is {needed}, but the cluster has "
            f"{cluster.devices} devices. Change one of the four."
        )
    if not 0 <= rank < needed:
        raise ValueError(f"rank={rank} must be from 0 to {needed - 1}.")
    traced = trace(workload, cluster, layout, rank % tied_ranks(layout))
    return step_of(traced, workload, cluster, layout)


class _Traffic(NamedTuple):
    sent: float
    waiting: float


class _Held(NamedTuple):
    """Parameters of a rank, and the ranks that hold the same shards of them."""

    parameters: Parameters
    ranks: range


def _held(traced: Trace, layout: Layout) -> list[_Held]:
    dense = ranks_along(layout, "dp_cp")
    if layout.ep == 1:  # experts are then replicated like a norm's weight
        return [_Held(traced.parameters, dense)]
    experts = _Held(traced.experts, ranks_along(layout, "expert_dp"))
    return [_Held(traced.parameters - traced.experts, dense), experts]


def step_of(traced: Trace, workload: Workload, cluster: Cluster, layout: Layout) -> Prediction:
    """Return the step that runs `traced` as often as the layout accumulates."""
    busy = traced.attention_seconds + traced.other_seconds
    parameters = traced.parameters
    width, held = workload.dtype.itemsize, _held(traced, layout)
    if layout.fsdp:
        owned = sum(part.total / len(ranks) for part, ranks in held)
        weights = _fully_sharded(held, width, busy, cluster, layout)
        # Two blocks are gathered at a time. One's gradients exist whole, and again in float32.
        gathered = parameters.outside_blocks + 2 * parameters.in_largest_block
        unit = max(parameters.outside_blocks, parameters.in_largest_block)
        copies = gathered * width + unit * (width + _FLOAT32)
    else:
        owned = parameters.total
        weights = _replicated(held, cluster)
        copies = parameters.total * width if width < _FLOAT32 else 0  # autocast's
    state = round(owned * _STATE_BYTES + copies)
    buffers = count_communicators(layout) * cluster.communicator_bytes
    waiting = layout.accumulate * traced.waiting_seconds + weights.waiting
    optimizer = cluster.compute_seconds(0, owned * _OPTIMIZER_BYTES)
    sent = Counter({axis: layout.accumulate * n for axis, n in traced.sent_bytes.items()})
    sent["weights"] = round(weights.sent)
    return Prediction(
        layout=layout,
        samples=workload.batch * layout.dp * layout.accumulate,
        step_seconds=layout.accumulate * busy + waiting + optimizer,
        waiting_seconds=waiting,
        activation_bytes=traced.activation_bytes,
        state_bytes=state,
        communicator_bytes=buffers,
        fits=traced.activation_bytes + state + buffers <= cluster.usable_bytes,
        sent_bytes=dict(+sent),
    )


def _round_a_ring(size: float, ranks: range, cluster: Cluster) -> _Traffic:
    """A gather or a reduce-scatter of `size` bytes in all. An all-reduce is one of each."""
    sent = size * (len(ranks) - 1) / len(ranks)
    return _Traffic(sent, cluster.send_seconds(sent, ranks, "ring"))


def _in_turn(parts: Iterable[_Traffic]) -> _Traffic:
    return _Traffic(*map(sum, zip(*parts, strict=True)))


def _replicated(held: list[_Held], cluster: Cluster) -> _Traffic:
    """`reduce_gradients` runs once, after the last backward pass."""
    counts = [(part.total - part.replicated, ranks) for part, ranks in held]
    counts.append((sum(part.replicated for part, _ in held), range(cluster.devices)))
    return _in_turn(_round_a_ring(2 * _FLOAT32 * n, ranks, cluster) for n, ranks in counts)


def _fully_sharded(
    held: list[_Held], width: int, busy: float, cluster: Cluster, layout: Layout
) -> _Traffic:
    """For each micro-batch, blocks are gathered twice and the rest once, and all is reduced."""
    reduced = _FLOAT32 if cluster.accelerator else 2 * _FLOAT32  # gloo all-reduces, then partitions

    def traffic(size_of: Callable[[Parameters], int]) -> _Traffic:
        return _in_turn(_round_a_ring(size_of(part), ranks, cluster) for part, ranks in held)

    every = traffic(lambda part: part.total * (2 * width + reduced) - part.outside_blocks * width)
    # Nothing hides the first gathers and the last reductions.
    ends = traffic(lambda part: (part.outside_blocks + part.in_largest_block) * (width + reduced))
    waiting = max(every.waiting - busy, ends.waiting)
    own_replicated = 2 * _FLOAT32 * sum(part.replicated / len(ranks) for part, ranks in held)
    once = _round_a_ring(own_replicated, ranks_along(layout, "tp"), cluster)
    count = layout.accumulate
    return _Traffic(count * every.sent + once.sent, count * waiting + once.waiting)
