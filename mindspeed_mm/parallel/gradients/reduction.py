"""From each rank's term of a gradient to the gradient of the mean of all ranks' losses.

Internal.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.parallel.exchanges.buckets import average_
from mindspeed_mm.parallel.mesh.agreement import all_reduce_, gather_results, require_same
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.fsdp_parity import finish_reduction
from mindspeed_mm.parallel.parameters.parameter_state import Left
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded, local_piece
from mindspeed_mm.parallel.parameters.weights import Weight, check_layout, weights_of

from ._batch_norm import warn_of_batch_norm
from ._drift import warn_of_drift
from .label_counts import warn_of_unequal_label_counts
from .overflow import spread_overflow


class _Status(NamedTuple):
    """What a rank has for one parameter. The ranks act on the maximum of each field."""

    present: int = False
    absent: int = False
    left: int = Left.NOTHING
    sparse_dims: int = 0


@torch.no_grad()
def reduce_gradients(
    model: nn.Module,
    groups: Groups,
    device: torch.device,
    clipping: Callable[[], Mapping[str, Any]] | None = None,
) -> list[Weight]:
    """Average each gradient over the ranks that hold a copy of its parameter.

    Args:
        clipping: if that is to follow, a check of its arguments that returns them.
    """
    weights, statuses = _gather_statuses(model, groups, clipping)
    present = []
    for weight, status in zip(weights, statuses, strict=True):
        weight.state.is_placeholder = False
        if status.present:
            present.append((weight, status))
        else:  # as on one device, the optimizer must skip a parameter that no rank has used
            weight.parameter.grad = None
    has_work = any(status.left or status.absent for _, status in present)
    if groups.stage.size == 1 or (clipping and not has_work):
        return weights
    warn_of_drift(weights, groups, device)
    warn_of_unequal_label_counts(groups)
    warn_of_batch_norm(model, groups, device)

    pending = defaultdict(list)
    for weight, status in present:
        group = weight.left_to_average(Left.EVERYTHING if status.absent else status.left, groups)
        pending[group].append(_dense_gradient(weight.parameter))
    for group, grads in pending.items():
        if group.size > 1:
            average_(grads, group, device)
    if has_work:
        spread_overflow([weight for weight, _ in present], groups.stage, device)

    under_fsdp = any(is_fully_sharded(weight.parameter) for weight in weights)
    for weight, status in present:
        _finish(weight, status, under_fsdp)
    return weights


def _gather_statuses(
    model: nn.Module, groups: Groups, clipping: Callable[[], Mapping[str, Any]] | None
) -> tuple[list[Weight], list[_Status]]:
    """Check the call on all ranks, and agree on what to do. Usually that takes one message."""
    hosts = groups.stage_host
    try:
        weights = weights_of(model)
        check_layout(weights, groups)
        finish_reduction(model)
        facts = {"call": "clip_grad_norm_", **clipping()} if clipping else {"call": "reduction"}
    except Exception as error:
        _same_on_all(hosts, f"rank {hosts.rank} failed", "")
        gather_results(hosts, partial(_raise, error))
        raise
    statuses = [_status(weight, after_unscaling=clipping is not None) for weight in weights]
    same_call, same_statuses = _same_on_all(hosts, (facts, _described(weights)), statuses)
    if not same_call:
        require_same(
            hosts, gather_results(hosts, lambda: facts), "Make the same call on every rank."
        )
        require_same_model(weights, hosts)
    if not same_statuses:
        statuses = [_Status(*row) for row in host_maximum(statuses, hosts)]
    return weights, statuses


def _raise(error: Exception) -> None:
    raise error


def _same_on_all(hosts: Group, *values: Any) -> list[bool]:
    digests = [zlib.crc32(repr(value).encode()) >> 1 for value in values]  # an int32 holds them
    extremes = host_maximum([[digest, -digest] for digest in digests], hosts)
    return [highest == -minus_lowest for highest, minus_lowest in extremes]


def _described(weights: Sequence[Weight]) -> list[str]:
    return [f"{w.name} {list(w.full_shape)} {w.parameter.dtype}" for w in weights]


def require_same_model(weights: Sequence[Weight], hosts: Group) -> None:
    """Raise on all ranks unless they are about to send the same tensors."""
    described = _described(weights)
    if not all(_same_on_all(hosts, described)):
        by_rank = [set(names) for names in gather_results(hosts, lambda: described)]
        odd = sorted(set.union(*by_rank) - set.intersection(*by_rank))
        raise ValueError(
            f"The ranks' models differ in {odd[:6] or 'the order of their parameters'}. "
            "Build the same model on every rank, and pass the same one to this call."
        )


def host_maximum(rows: Sequence[Sequence[int]], hosts: Group) -> list[list[int]]:
    """Return the maximum of each number over the ranks, without waiting for the device."""
    table = torch.tensor(rows, dtype=torch.int32, device="cpu")
    if table.numel() and hosts.size > 1:
        all_reduce_(table, hosts, dist.ReduceOp.MAX)
    return table.tolist()


def _status(weight: Weight, after_unscaling: bool) -> _Status:
    grad, state = weight.parameter.grad, weight.state
    if grad is None or state.is_placeholder:
        return _Status(absent=weight.parameter.numel() > 0)
    left = state.left_to_reduce(grad, after_unscaling)
    return _Status(present=True, left=left, sparse_dims=grad.sparse_dim() if grad.is_sparse else 0)


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return local_piece(parameter.grad)


def _finish(weight: Weight, status: _Status, under_fsdp: bool) -> None:
    parameter = weight.parameter
    assert parameter.grad is not None
    if under_fsdp and not parameter.numel():
        # FSDP leaves empty shards plain, and fused optimizers cannot mix those with its own.
        parameter.grad = None
        return
    if status.sparse_dims:
        parameter.grad = parameter.grad.to_sparse(status.sparse_dims)
    weight.state.record_progress(parameter, Left.NOTHING)
