"""The calls into the collective library that move activations.

The library is NCCL, HCCL or gloo. Each call starts a collective, and returns a function that waits
for it.

Buffers are flat. Nothing here knows of autograd, but the operators that compiled code takes have
derivatives of their own.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_mm.backends.torch_internals import all_to_all_single_autograd
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.liveness import raise_if_rank_is_missing

from .traffic import note_sent

Pending = Callable[[], Tensor]  # waits for a tensor that is in flight, and returns it

_functional = torch.ops._c10d_functional
_differentiable = torch.ops._c10d_functional_autograd


def has_native_collectives(group: Group) -> bool:
    """Say whether the library's own all-gather and reduce-scatter are the fastest way."""
    # Gloo's reduce-scatter moves twice the needed bytes. HCCL documents powers of two only.
    power_of_two = group.size & (group.size - 1) == 0
    return "nccl" in group.backend or ("ccl" in group.backend and power_of_two)


def has_point_to_point(group: Group, like: Tensor) -> bool:
    """Say whether `send_and_receive` works. Gloo sends from host memory only."""
    return not torch.compiler.is_compiling() and (like.is_cpu or group.backend != "gloo")


def all_gather(flat: Tensor, group: Group) -> Pending:
    note_sent(flat, group.size - 1)
    operators = _differentiable if torch.compiler.is_compiling() else _functional
    return _awaited(operators.all_gather_into_tensor(flat, group.size, group.name), "all-gather")


def reduce_scatter(flat: Tensor, group: Group) -> Pending:
    note_sent(flat, 1 - 1 / group.size)
    operators = _differentiable if torch.compiler.is_compiling() else _functional
    received = operators.reduce_scatter_tensor(flat, "sum", group.size, group.name)
    return _awaited(received, "reduce-scatter")


def all_reduce(x: Tensor, operation: str, group: Group) -> Pending:
    note_sent(x, 2 - 2 / group.size)
    return _awaited(_functional.all_reduce(x.contiguous(), operation, group.name), "all-reduce")


def all_to_all(flat: Tensor, outgoing: list[int], incoming: list[int], group: Group) -> Pending:
    if torch.compiler.is_compiling():
        received = all_to_all_single_autograd(flat, incoming, outgoing, group.name)  # type: ignore[arg-type]
    else:
        note_sent(flat, 1 - outgoing[group.rank] / max(flat.numel(), 1))
        received = _functional.all_to_all_single(flat, incoming, outgoing, group.name)
    return _awaited(received, "all-to-all")


def even_all_to_all(flat: Tensor, group: Group) -> Pending:
    """Pass no sizes. With them HCCL takes AlltoAllV, which waits for the stream between hosts."""
    received = torch.empty_like(flat)
    if not flat.numel():  # no rank has anything to send
        return lambda: received
    note_sent(flat, 1 - 1 / group.size)
    work = dist.all_to_all_single(received, flat, group=group.process_group, async_op=True)
    return _Requests([work], flat, received, "all-to-all").wait


def send_and_receive(
    outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], result: Tensor, group: Group
) -> Pending:
    """Send to some ranks of the group and receive from some, into views of `result`.

    NCCL and HCCL connect in a group's first call, for which they need all its ranks. So each rank
    sends to the next one, if only a placeholder.
    """
    for x in outgoing.values():
        note_sent(x)
    after, before = ((group.rank + step) % group.size for step in (1, -1))
    requests = []
    for call, tensors, neighbour in ((dist.isend, outgoing, after), (dist.irecv, incoming, before)):
        filled = {peer: x for peer, x in tensors.items() if x.numel()}
        if neighbour not in filled:
            filled[neighbour] = result.new_empty(1)
        for peer, x in filled.items():
            requests.append(dist.P2POp(call, x, group.ranks[peer], group.process_group))
    if result.is_meta:  # a batch asks for its device's back end, and a plan has no device
        works = [request.op(request.tensor, request.peer, request.group) for request in requests]
    else:
        try:
            works = dist.batch_isend_irecv(requests)
        except RuntimeError as error:
            raise_if_rank_is_missing(error, "send and receive")
            raise
    return _Requests(works, requests, result, "send and receive").wait


def _awaited(received: Tensor, collective: str) -> Pending:
    def wait() -> Tensor:
        try:
            return _functional.wait_tensor(received)
        except RuntimeError as error:
            raise_if_rank_is_missing(error, collective)
            raise

    return wait


class _Requests:
    """Keeps what is being sent alive until the wait, and no longer."""

    def __init__(
        self, works: Sequence[dist.Work | None], sent: object, received: Tensor, collective: str
    ) -> None:
        self._works, self._sent, self._received = works, sent, received
        self._collective = collective

    def wait(self) -> Tensor:
        try:
            for work in self._works:
                if work is not None:
                    work.wait()
        except RuntimeError as error:
            raise_if_rank_is_missing(error, self._collective)
            raise
        self._works, self._sent = (), None
        return self._received
