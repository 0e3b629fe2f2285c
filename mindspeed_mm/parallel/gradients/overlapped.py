"""Average gradients while the backward pass is still computing others. Internal."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.parallel.exchanges.buckets import Average, fill_buckets
from mindspeed_mm.parallel.mesh.communicators import form_communicator
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.parameter_state import Left
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded
from mindspeed_mm.parallel.parameters.weights import Weight, check_layout, weights_of

from ._arrivals import Arrival, arrivals_of, in_step
from .overflow import spread_overflow
from .reduction import host_maximum, require_same_model


@contextmanager
def sending_early(model: nn.Module, groups: Groups, device: torch.device) -> Iterator[None]:
    """Average what can be averaged during the block. `reduce_gradients` must follow.

    That is each gradient which the block's first backward pass computes on every rank, in step
    with the layers' collectives. Nothing else may use the groups that hold the weights' copies.
    """
    weights = weights_of(model)
    check_layout(weights, groups)
    if isinstance(model, DistributedDataParallel) or _under_fsdp(weights, groups):
        yield  # they overlap their part themselves
        return
    require_same_model(weights, groups.stage_host)
    queue = _Queue(weights, groups, device)
    with queue.hooks, _before_backward(queue.plan):
        yield
    queue.receive()


def _under_fsdp(weights: list[Weight], groups: Groups) -> bool:
    here = any(is_fully_sharded(weight.parameter) for weight in weights)
    return bool(host_maximum([[here]], groups.stage_host)[0][0])


@contextmanager
def _before_backward(callback: Callable[[Any], None]) -> Iterator[None]:
    """Show `callback` the tensors from which a backward pass is about to start.

    torch has no hook for that. A `TorchFunctionMode` would slow every operator of a forward pass in
    the block, and keep it from compiling.
    """
    backward = torch.autograd.backward

    def announced(tensors: Any, *args: Any, **kwargs: Any) -> None:
        callback(tensors)
        backward(tensors, *args, **kwargs)

    with mock.patch.object(torch.autograd, "backward", announced):
        yield


class _Bucket(NamedTuple):
    due: int  # it leaves when this many of the queue's first weights have arrived
    weights: list[Weight]
    group: Group


class _Queue:
    """The buckets of all groups. They leave in one order, however the gradients arrive."""

    def __init__(self, weights: list[Weight], groups: Groups, device: torch.device) -> None:
        self._weights, self._groups, self._device = weights, groups, device
        self.hooks = ExitStack()
        self._planned = False
        self._waiting: deque[_Bucket] = deque()
        self._in_flight: list[tuple[list[Weight], Average]] = []
        self._arrived: set[Weight] = set()
        self._complete = 0  # how many of the first weights have arrived
        self._outdated: set[Weight] = set()  # what was sent is not their final gradient

    def plan(self, outputs: Any) -> None:
        """Agree on the buckets of the backward pass from `outputs`. Only the first call counts."""
        if self._planned:
            return
        self._planned, groups = True, self._groups
        self._arrivals = arrivals_of(outputs)  # kept, so that later graphs get the same nodes
        self._weights = _common_order(self._weights, self._arrivals, groups)
        holders = dict.fromkeys(weight.copies(groups) for weight in self._weights)
        buckets = [bucket for group in holders for bucket in self._buckets(group)]
        self._waiting.extend(sorted(buckets, key=lambda bucket: bucket.due))
        for group in dict.fromkeys([groups.stage, *holders] if holders else []):
            form_communicator(group, groups.stage_host, self._device)
        for weight in self._weights:
            hook = self._arrivals[weight.parameter].node.register_hook(
                partial(self._arrive, weight)
            )
            self.hooks.enter_context(hook)

    @torch.no_grad()
    def receive(self) -> None:
        self.plan(())  # the others may have run a backward pass where this rank ran none
        self._send_up_to(len(self._weights))
        rows = [[w.parameter.grad is not None, w in self._outdated] for w in self._weights]
        flags = zip(self._weights, host_maximum(rows, self._groups.stage_host), strict=True)
        done = [weight for weight, (present, outdated) in flags if present and not outdated]
        means: dict[Weight, Tensor] = {}
        for weights, average in self._in_flight:
            means.update(zip(weights, average.wait(), strict=True))
        for weight in done:
            parameter = weight.parameter
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if weight in means:
                parameter.grad.copy_(means[weight])
        spread_overflow(done, self._groups.stage, self._device)
        for weight in done:
            weight.state.record_progress(weight.parameter, Left.NOTHING)

    def _buckets(self, group: Group) -> Iterator[_Bucket]:
        # TP ranks may fill their buckets of shards differently. A bucket therefore waits for all
        # earlier weights, not only its own, so that it never holds up another on some ranks only.
        places = [i for i, w in enumerate(self._weights) if w.copies(self._groups) is group]
        if group.size > 1:
            for members in fill_buckets([self._weights[i].parameter for i in places]):
                weights = [self._weights[places[member]] for member in members]
                yield _Bucket(places[members[-1]] + 1, weights, group)

    def _arrive(self, weight: Weight, *_: Any) -> None:
        if weight in self._arrived:
            self._outdated.add(weight)
        self._arrived.add(weight)
        while (
            self._complete < len(self._weights) and self._weights[self._complete] in self._arrived
        ):
            self._complete += 1
        self._send_up_to(self._complete)

    @torch.no_grad()
    def _send_up_to(self, count: int) -> None:
        while self._waiting and self._waiting[0].due <= count:
            _, weights, group = self._waiting.popleft()
            terms = [self._term(weight) for weight in weights]
            self._in_flight.append((weights, Average(terms, group, self._device)))

    def _term(self, weight: Weight) -> Tensor:
        grad = weight.parameter.grad
        if grad is not None and grad.is_sparse:
            self._outdated.add(weight)
        return torch.zeros_like(weight.parameter) if grad is None or grad.is_sparse else grad


def _common_order(
    weights: list[Weight], found: dict[Tensor, Arrival], groups: Groups
) -> list[Weight]:
    """Return the weights whose gradients all ranks compute in step, the earliest first."""
    arrivals = [found.get(weight.parameter) for weight in weights]
    rows = [
        [False, arrival.nodes_before] if arrival and steady else [True, 0]
        for arrival, steady in zip(arrivals, in_step(arrivals, groups.layers_host), strict=True)
    ]
    agreed = zip(weights, host_maximum(rows, groups.stage_host), strict=True)
    turns = {weight: turn for weight, (left_out, turn) in agreed if not left_out}
    return sorted(turns, key=turns.__getitem__)
