"""Check that the copies of a model's tensors have not drifted apart."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.gradients.reduction import host_maximum, require_same_model
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.parameters.shard import Shard
from mindspeed_mm.parallel.parameters.weights import is_fully_sharded, weights_of

from .compare import Difference, assert_no_complaints, compare, tolerance_for


@torch.no_grad()
def assert_replicas_equal(
    model: nn.Module, *, gradients: bool = False, parallel: ParallelContext | None = None
) -> None:
    """Raise on every rank unless all copies of each parameter are equal, bit for bit. A collective.

    Rows that several tensor-parallel ranks share are summed in different orders, so their
    parameters may differ by rounding.

    Args:
        gradients: whether to compare the gradients too.
    """
    __tracebackhide__ = True
    parallel = get_parallel_context() if parallel is None else parallel
    hosts = parallel.groups.stage_host
    if hosts.size == 1:
        return
    mine = [
        _difference(*entry, parallel).complaint for entry in _tensors(model, gradients, parallel)
    ]
    by_rank = zip(
        hosts.ranks, gather_results(hosts, lambda: [each for each in mine if each][:3]), strict=True
    )
    assert_no_complaints(
        "The ranks' copies differ from the first. Was one seed set on all ranks before the model "
        "was built, and reduce_gradients called before each step?",
        [Difference(torch.inf, f"On rank {r}, {text}") for r, texts in by_rank for text in texts][
            :8
        ],
    )


def _tensors(
    model: nn.Module, gradients: bool, parallel: ParallelContext
) -> Iterator[tuple[str, Tensor, Shard | None]]:
    weights = weights_of(model)
    require_same_model(weights, parallel.groups.stage_host)
    present = host_maximum(
        [[w.parameter.grad is not None] for w in weights], parallel.groups.stage_host
    )
    for weight, (has_gradient,) in zip(weights, present, strict=True):
        yield weight.name, weight.parameter, weight.shard
        if gradients and has_gradient:
            grad = weight.parameter.grad
            grad = torch.zeros_like(weight.parameter) if grad is None else grad
            yield f"{weight.name}.grad", grad.to_dense() if grad.is_sparse else grad, weight.shard


def _difference(name: str, held: Any, shard: Shard | None, parallel: ParallelContext) -> Difference:
    held = held.full_tensor() if is_fully_sharded(held) else held.detach()
    first = (held if shard is None else shard.gather(held)).clone(
        memory_format=torch.contiguous_format
    )
    stage = parallel.groups.stage
    dist.broadcast(first, stage.ranks[0], stage.process_group)
    tolerance = tolerance_for([held.dtype]) if shard is not None and shard.shared else 0.0
    expected = first if shard is None else shard.cut(first)
    return (
        Difference(0.0) if torch.equal(held, expected) else compare(name, held, expected, tolerance)
    )
