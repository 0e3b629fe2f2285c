"""What a `Schedule` means for one call of a layer.

Every choice here follows from the settings and from sizes that all ranks of a group know, so that
all divide their collectives alike.

Internal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends.devices import overlapped_head_groups

from .context import ParallelContext
from .exchanges.asynchronous import after_checkpointed_collectives
from .exchanges.steps import Gathering, Steps
from .exchanges.tokens import TokenLayout
from .mesh.group import Group
from .partition import Partition
from .recomputation import recompute

# More pieces hide a little more, but cost launches and make the matmuls narrow.
_STEPS_TO_OVERLAP = 2
_GROUPS_TO_RECOMPUTE = 8


def overlaps(parallel: ParallelContext, like: Tensor, elements: int) -> bool:
    """Say whether to overlap the exchange of a tensor of which a rank has about `elements`."""
    wish = parallel.settings.schedule.overlap
    if torch.compiler.is_compiling():
        return False  # one graph serves all lengths, and the compiler places the waits
    return elements >= backends.least_overlapped_elements(like.device) if wish is None else wish


def steps_for(
    parallel: ParallelContext,
    group: Group,
    partition: Partition,
    like: Tensor,
    dim: int,
    width: int,
) -> Steps:
    """Return the steps for sending tokens that are `width` wide, and otherwise like `like`."""
    if group.size == 1:
        return Steps(group, partition, dim)
    batch = math.prod([size for d, size in enumerate(like.shape[:-1]) if d != dim % like.dim()])
    overlap = overlaps(parallel, like, partition.total // group.size * batch * width)
    return Steps(group, partition, dim, _STEPS_TO_OVERLAP if overlap else 1)


def start_gathering(
    parallel: ParallelContext, x: Tensor, dim: int, layout: TokenLayout, in_steps: bool = False
) -> Gathering:
    """Start to gather this rank's CP chunk for a matmul, in the dtype that autocast gives it.

    Args:
        in_steps: whether to go in steps even where the schedule would not overlap.
    """
    group = layout.axes.tp
    if in_steps and group.size > 1:
        steps = Steps(group, layout.over_tp, dim, _STEPS_TO_OVERLAP)
    else:
        steps = steps_for(parallel, group, layout.over_tp, x, dim, x.shape[-1])
    return Gathering(steps, x if group.size == 1 else backends.autocast_inputs(x)[0])


def regathers(parallel: ParallelContext) -> bool:
    """Say whether backward is to gather a matmul's input again, rather than find it in memory."""
    return not parallel.settings.schedule.keep_gathered_input and parallel.tp_size > 1


def regathering(
    parallel: ParallelContext, gather_and_project: Callable[..., Tensor], *args: Any
) -> Tensor:
    """Make a call, and repeat it in backward if the schedule is not to keep what it gathers."""
    if not regathers(parallel):
        return gather_and_project(*args)
    return after_checkpointed_collectives(
        recompute(gather_and_project, *args, keep_attention=False)
    )


def recomputes_head_groups(parallel: ParallelContext) -> bool:
    return parallel.settings.schedule.recompute_head_groups and torch.is_grad_enabled()


def most_head_groups(parallel: ParallelContext, like: Tensor, overlap: bool) -> int:
    """Return into how many groups attention divides its heads, if it has enough of them."""
    recomputes = recomputes_head_groups(parallel)
    if not (recomputes or overlap):
        return 1
    usual = _GROUPS_TO_RECOMPUTE if recomputes else overlapped_head_groups(like.device)
    return parallel.settings.schedule.head_groups or usual
