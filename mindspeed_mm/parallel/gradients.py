"""From each rank's term of a gradient to the gradient of the mean of all ranks' losses."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import marks
from .agreement import share
from .buckets import average_
from .collectives import all_reduce
from .drift import warn_of_drift
from .group import Group
from .label_counts import warn_of_unequal_label_counts
from .norms import piece_norms, statistics_dtype
from .topology import ALONE, Groups
from .weights import Weight, check_layout, is_fully_sharded, local_piece, weights_of


class _Status(NamedTuple):
    """What a rank has for one parameter. The ranks act on the maximum of each field."""

    present: int = False
    absent: int = False
    left: int = marks.NOTHING
    sparse_dims: int = 0


@torch.no_grad()
def reduce_gradients(model: nn.Module, groups: Groups, device: torch.device) -> None:
    """Average each gradient over the ranks that hold a copy of its parameter."""
    weights = weights_of(model)
    check_layout(weights, groups)
    if groups.stage.size == 1:
        _drop_unused(weights, [marks.take_presence(weight) for weight in weights])
        return
    require_same_model(weights, groups.stage_host)
    warn_of_drift(weights, groups, device)
    warn_of_unequal_label_counts(groups)
    rows = host_maximum(list(map(_status, weights)), groups.stage_host)
    statuses = [_Status(*row) for row in rows]
    _drop_unused(weights, [status.present for status in statuses])
    present = [pair for pair in zip(weights, statuses, strict=True) if pair[1].present]

    pending = defaultdict(list)
    for weight, status in present:
        pending[_group_left(weight, status, groups)].append(_dense_gradient(weight.parameter))
    for group in (groups.dp_cp, groups.stage, groups.tp):
        if group.size > 1:
            average_(pending[group], group, device)
    if any(status.left or status.absent for _, status in present):
        spread_overflow([weight for weight, _ in present], groups.stage, device)

    under_fsdp = any(is_fully_sharded(weight.parameter) for weight in weights)
    for weight, status in present:
        _finish(weight.parameter, status, under_fsdp)


def require_same_model(weights: Sequence[Weight], hosts: Group) -> None:
    """Raise on all ranks unless they are about to send the same tensors."""
    described = [f"{w.name} {list(w.whole_shape)} {w.parameter.dtype}" for w in weights]
    digest = zlib.crc32("\n".join(described).encode())
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, hosts.process_group)
    if extremes.sum() != 0:
        by_rank = [set(names) for names in share(hosts, lambda: described)]
        odd = sorted(set.union(*by_rank) - set.intersection(*by_rank))
        raise ValueError(
            f"The ranks' models differ in {odd[:6] or 'the order of their parameters'}. "
            "Build the same model on every rank, and pass the same one to this call."
        )


def host_maximum(rows: Sequence[Sequence[int]], hosts: Group) -> list[list[int]]:
    """Return the maximum of each number over the ranks, without waiting for the device."""
    table = torch.tensor(rows, dtype=torch.int32, device="cpu")
    if table.numel() and hosts.size > 1:
        dist.all_reduce(table, dist.ReduceOp.MAX, hosts.process_group)
    return table.tolist()


def _status(weight: Weight) -> _Status:
    grad = weight.parameter.grad
    if not marks.take_presence(weight):
        return _Status(absent=weight.parameter.numel() > 0)
    assert grad is not None
    left = marks.left_now(weight.parameter)
    return _Status(present=True, left=left, sparse_dims=grad.sparse_dim() if grad.is_sparse else 0)


def _drop_unused(weights: Sequence[Weight], present: Sequence[int]) -> None:
    """As on one device, the optimizer must skip a parameter that no rank has used."""
    for weight, used in zip(weights, present, strict=True):
        if not used:
            weight.parameter.grad = None


def _group_left(weight: Weight, status: _Status, groups: Groups) -> Group:
    left = marks.EVERYTHING if status.absent else status.left
    if left == marks.EVERYTHING and not is_fully_sharded(weight.parameter):
        return groups.dp_cp if weight.shard else groups.stage
    return ALONE if left == marks.NOTHING or weight.shard else groups.tp


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return local_piece(parameter.grad)


def spread_overflow(weights: Sequence[Weight], group: Group, device: torch.device) -> None:
    """If one rank's shard of a gradient is not finite, put a NaN into all ranks' gradients.

    A loss scaler looks only at its own rank, and all must skip the same steps.
    """
    if not any(weight.shard for weight in weights):
        return
    dtype = statistics_dtype(weight.parameter for weight in weights)
    shards = [local_piece(weight.parameter.grad) for weight in weights if weight.shard]
    one_or_nan = all_reduce(piece_norms(shards, 2.0, dtype, device).sum(), group) * 0 + 1
    grads = [local_piece(weight.parameter.grad) for weight in weights]
    scale_([grad[(0,) * grad.dim()] for grad in grads if grad.numel()], one_or_nan)


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply in place by a scalar tensor, without reading it on the host."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    for (device, _), members in kinds.items():
        torch._foreach_mul_(members, factor.to(device))


def _finish(parameter: nn.Parameter, status: _Status, under_fsdp: bool) -> None:
    assert parameter.grad is not None
    if under_fsdp and not parameter.numel():
        # FSDP leaves empty shards plain, and fused optimizers cannot mix those with its own.
        parameter.grad = None
        return
    if status.sparse_dims:
        parameter.grad = parameter.grad.to_sparse(status.sparse_dims)
    marks.mark_averaged(parameter)
