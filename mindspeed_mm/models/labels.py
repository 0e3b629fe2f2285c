"""Count the labels of a global batch, so that its loss is one mean however it is divided.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.mesh.agreement import gather_results

IGNORED = -100


def labels_per_replica(
    labels: Tensor | Iterable[Tensor],
    *,
    shift: bool = True,
    parallel: ParallelContext | None = None,
) -> float:
    """Return the `num_items_in_batch` that gives a step the gradients of one device.

    That is the number of labels in the global batch, divided by the number of replicas because
    their gradients are averaged. All ranks call it. Labels on a device make the host wait for it.

    Args:
        labels: this replica's, or to accumulate, those of each of the step's micro-batches.
            -100 does not count.
        shift: whether they are a language model's, [b, s], which never predicts the first token.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    parallel.check_usable()

    def count() -> int:
        batches = [labels] if isinstance(labels, Tensor) else labels
        return sum(count_labels(_predicted(batch, shift)) for batch in batches)

    # The mean over all ranks is that over the replicas, whose ranks hold the same labels.
    counts = gather_results(parallel.groups.stage_host, count)
    return max(sum(counts), 1) / len(counts)


def count_labels(labels: Tensor) -> int:
    return labels.numel() if labels.is_floating_point() else int((labels != IGNORED).sum())


def _predicted(labels: Tensor, shift: bool) -> Tensor:
    if not isinstance(labels, Tensor):
        raise TypeError(
            f"labels holds a {type(labels).__name__}. Pass the tensor of labels, or a list with "
            "that of each micro-batch."
        )
    if shift and (labels.dim() != 2 or labels.is_floating_point()):
        raise ValueError(
            f"The labels are {list(labels.shape)} {labels.dtype}, but a language model's are "
            "[b, s] integers. Pass several micro-batches as a list, and a classifier's labels "
            "with shift=False."
        )
    return labels[:, 1:] if shift else labels
