"""Average gradients while the backward pass is still computing others."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import marks
from .buckets import Average, fill_buckets
from .gradients import host_maximum, require_same_model, spread_overflow
from .group import Group
from .topology import Groups
from .weights import Weight, check_layout, is_fully_sharded, weights_of


class _Queue:
    """The buckets of one group. They leave in a fixed order, however the gradients arrive."""

    def __init__(self, weights: list[Weight], group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        buckets = fill_buckets([weight.parameter for weight in weights])
        self._waiting = deque([weights[index] for index in bucket] for bucket in buckets)
        self._travelling: list[tuple[list[Weight], Average]] = []
        self._arrived: set[Weight] = set()
        self.outdated: set[Weight] = set()  # what was sent is not their final gradient

    def arrive(self, weight: Weight, _: Tensor) -> None:
        if weight in self._arrived:
            self.outdated.add(weight)
        self._arrived.add(weight)
        while self._waiting and self._arrived.issuperset(self._waiting[0]):
            self._send()

    def flush(self) -> None:
        while self._waiting:
            self._send()

    def means(self) -> Iterator[tuple[Weight, Tensor]]:
        for bucket, average in self._travelling:
            yield from zip(bucket, average.wait(), strict=True)

    @torch.no_grad()
    def _send(self) -> None:
        bucket, terms = self._waiting.popleft(), []
        for weight in bucket:
            grad = weight.parameter.grad
            if grad is not None and grad.is_sparse:
                self.outdated.add(weight)
                grad = None
            terms.append(torch.zeros_like(weight.parameter) if grad is None else grad)
        self._travelling.append((bucket, Average(terms, self._group, self._device)))


@contextmanager
def sending_early(model: nn.Module, groups: Groups, device: torch.device) -> Iterator[None]:
    """Average what can be averaged during the block. `reduce_gradients` must follow.

    Nothing else may use `groups.dp_cp` and `groups.stage`: a rank that lacks a gradient sends
    that bucket later than the others do.
    """
    weights = weights_of(model)
    check_layout(weights, groups)
    if isinstance(model, DistributedDataParallel) or _under_fsdp(weights, groups):
        yield  # they overlap their part themselves
        return
    require_same_model(weights, groups.stage_host)
    trained = host_maximum([[weight.parameter.requires_grad] for weight in weights], groups)
    # Gradients arrive roughly from the last parameter to the first.
    weights = [weight for weight, (flag,) in zip(weights, trained, strict=True) if flag][::-1]
    queues = []
    with ExitStack() as hooks:
        for group, sharded in ((groups.dp_cp, True), (groups.stage, False)):
            members = [w for w in weights if bool(w.shard) == sharded and group.size > 1]
            queues.append(_Queue(members, group, device))
            for weight in members:
                if weight.parameter.requires_grad:
                    arrive = partial(queues[-1].arrive, weight)
                    hooks.enter_context(weight.parameter.register_post_accumulate_grad_hook(arrive))
        yield
    _receive(weights, queues, groups, device)


def _under_fsdp(weights: list[Weight], groups: Groups) -> bool:
    here = any(is_fully_sharded(weight.parameter) for weight in weights)
    return bool(host_maximum([[here]], groups)[0][0])


@torch.no_grad()
def _receive(
    weights: list[Weight], queues: list[_Queue], groups: Groups, device: torch.device
) -> None:
    for queue in queues:
        queue.flush()
    outdated = set.union(*(queue.outdated for queue in queues))
    flags = host_maximum([[w.parameter.grad is not None, w in outdated] for w in weights], groups)
    means = {weight: mean for queue in queues for weight, mean in queue.means()}
    done = [w for w, (present, late) in zip(weights, flags, strict=True) if present and not late]
    for weight in done:
        parameter = weight.parameter
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if weight in means:
            parameter.grad.copy_(means[weight])
    spread_overflow(done, groups.stage, device)
    for weight in done:
        marks.mark_averaged(weight.parameter)
