"""Notice that replicas each took a mean over another number of labels.

The objective is the mean of the replicas' losses. It is the loss of the global batch only if they
count equally many labels, or if the caller weights them, as `token_mean` does. So each mean is
recorded in backward with its upstream gradient, and a loss that is only looked at never counts.

Internal.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mindspeed_mm.parallel.consistency.spot_checks import SpotCheck
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups

Count = Callable[[], float]
_Mean = tuple[float, float]  # the number of labels, and the gradient by the loss

_MOST_KEPT = 32  # steps between two checks, and losses in one step


class _History:
    """The last steps' means. They stay on the device until a check reads them."""

    def __init__(self) -> None:
        self.spot_check, self.has_warned = SpotCheck(), False
        self._steps: deque[deque[tuple[Count, Tensor]]] = deque(maxlen=_MOST_KEPT)
        self.start_step()

    def start_step(self) -> None:
        self._steps.append(deque(maxlen=_MOST_KEPT))

    def add(self, count: Count, gradient: Tensor | None) -> None:
        if gradient is not None:  # DDP passes None to an output that the loss does not use
            self._steps[-1].append((count, gradient.detach()))

    def take(self) -> list[list[_Mean]]:
        steps = [[(count(), gradient.item()) for count, gradient in step] for step in self._steps]
        self._steps.clear()
        return steps


_histories: WeakKeyDictionary[Group, _History] = WeakKeyDictionary()


def _history_of(groups: Groups) -> _History | None:
    """Return None where there is nothing to find out."""
    if torch.compiler.is_compiling() or groups.dp.size == 1 or groups.stage_host.backend == "fake":
        return None
    if groups.dp not in _histories:
        _histories[groups.dp] = _History()
    history = _histories[groups.dp]
    return None if history.has_warned else history


def record_mean(loss: Tensor, count: Count, groups: Groups) -> None:
    """Say that `loss` is this replica's mean over `count()` labels. Only a check calls `count`."""
    if loss.requires_grad and (history := _history_of(groups)) is not None:
        loss.register_hook(lambda gradient: history.add(count, gradient))


def warn_of_unequal_label_counts(groups: Groups) -> None:
    """End a step. Steps 1, 2, 4, 8, ... compare the means since the last check. A collective."""
    if (history := _history_of(groups)) is None:
        return
    if history.spot_check.is_due():
        by_replica = gather_results(groups.stage_host, history.take)[:: groups.replica_host.size]
        counts = next(_unequal_counts(by_replica), None)
    else:
        counts = None
    history.start_step()
    if counts is not None:
        history.has_warned = True
        warnings.warn(
            f"The data-parallel replicas counted from {min(counts)} to {max(counts)} labels, and "
            "each took the mean of its own, so the gradients are not those of one device. Pass "
            "num_items_in_batch=mindspeed_mm.models.labels_per_replica(labels) to the model, with "
            "shift=False for a classifier, or for the num_items of a head of your own. To "
            "accumulate, give that function a list of all the step's labels, and do not divide "
            "the losses.",
            stacklevel=5,
        )


def _unequal_counts(by_replica: Sequence[Sequence[Sequence[_Mean]]]) -> Iterator[list[int]]:
    """Yield the replicas' counts for each loss that they weighted alike although those differ."""
    for step in zip(*by_replica, strict=True):
        for means in zip(*step, strict=False):
            counts, gradients = zip(*means, strict=True)
            if len(set(counts)) > 1 and len(set(gradients)) == 1 and any(gradients):
                yield [int(count) for count in counts]
