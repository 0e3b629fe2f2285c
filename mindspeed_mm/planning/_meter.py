"""Count what the operators of a traced pass cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from mindspeed_mm.backends.torch_internals import TorchDispatchMode
from mindspeed_mm.parallel.mesh.group import Group

from ._storages import Block, Storages
from .cluster import Cluster, Pattern

_aten, _collectives, _in_place = torch.ops.aten, torch.ops._c10d_functional, torch.ops.c10d
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward
_FREE = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten._unsafe_view}


class Attention(NamedTuple):
    """The shape of a self-attention kernel's call."""

    heads: int
    tokens: int  # of the whole batch
    query_bytes: int
    key_value_bytes: int


class _Transfer(NamedTuple):
    arrival: float
    sent: Tensor | None  # the library holds it until the wait


class Meter(TorchDispatchMode):
    """Operators run one after another. Collectives run beside them, one at a time in a group.

    What happens inside `block` counts as often as that block is repeated.
    """

    def __init__(self, cluster: Cluster, groups: dict[str, Group], existing: Iterable[Tensor]):
        super().__init__()
        self.block: Block | None = None
        self.storages = Storages(existing)
        self.seconds: dict[str, float] = defaultdict(float)  # "attention", "other" and "waiting"
        self.sent: Counter[str] = Counter()
        self.attention: Counter[Attention] = Counter()
        self.operators = 0
        self._cluster, self._clock = cluster, 0.0
        # Axes that cover the same ranks share a process group, and the last of their names.
        self._groups = {group.name: (axis, group) for axis, group in groups.items()}
        self._link_is_free: dict[tuple[int, ...], float] = defaultdict(float)
        self._transfers: dict[int, _Transfer] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self.operators += 1
        if operator is _collectives.wait_tensor:
            self._wait(args[:1])
            return args[0]  # as the real operator does; the fake one makes a copy
        if operator is _aten._local_scalar_dense:
            return 0  # without values, the layers read nothing but seeds
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        if func.namespace == "c10d":
            self._send_in_place(operator, args)
            return result
        if operator not in _FREE:
            self._wait(_tensors(args))
        outputs = _tensors([result])
        for output in outputs:
            self.storages.add(output, self.block)
        if func.namespace == "_c10d_functional":
            self._send(operator, args, result)
        elif operator not in _FREE and outputs:
            self._compute(operator, args, kwargs, result)
        return result

    def charge(self, flops: float, tensors: Sequence[Tensor]) -> None:
        """Count a kernel that is no operator of torch, and that reads or writes `tensors`."""
        self._wait(tensors)
        self._spend("other", self._cluster.compute_seconds(flops, sum(x.nbytes for x in tensors)))

    @property
    def _repeats(self) -> int:
        return 1 if self.block is None else self.block.repeats

    def _spend(self, kind: str, seconds: float) -> None:
        self._clock += seconds
        self.seconds[kind] += self._repeats * seconds

    def _compute(self, operator: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        kind, flops = "other", 0.0
        if operator is _ATTENTION:
            (q, k, _), is_causal = args[:3], args[4:5] == (True,)
            kind, flops = "attention", _attention_flops(q, k, is_causal)
            if q.shape[2] == k.shape[2]:
                call = Attention(q.shape[1], q.shape[0] * q.shape[2], q.nbytes, 2 * k.nbytes)
                self.attention[call] += self._repeats
        elif operator is _ATTENTION_BACKWARD:  # five products, where forward has two
            kind, flops = "attention", 2.5 * _attention_flops(args[1], args[2], args[7])
        elif operator in flop_registry:
            count: Callable[..., int] = flop_registry[operator]
            flops = count(*args, **kwargs, out_val=result)
        touched = sum(x.nbytes for x in _tensors([*args, result]))
        self._spend(kind, self._cluster.compute_seconds(flops, touched))

    def _send(self, operator: Any, args: Sequence[Any], result: Tensor) -> None:
        """Note one of the functional collectives."""
        x, name = args[0], args[-1]
        axis, group = self._groups[name]
        pattern: Pattern = "ring"
        if operator is _collectives.all_to_all_single:
            sent, pattern = x.nbytes - args[2][group.rank] * x.element_size(), "all_to_all"
        elif operator is _collectives.all_gather_into_tensor:
            sent = x.nbytes * (group.size - 1)
        else:
            passes = {_collectives.reduce_scatter_tensor: 1, _collectives.all_reduce: 2}[operator]
            sent = passes * x.nbytes * (group.size - 1) // group.size
        self._expect(result, self._occupy(name, sent, pattern), x)
        if axis == "ep" and operator is _collectives.all_gather_into_tensor:
            self._wait([result])  # the counts of a dispatch, which the host reads
            self._spend("waiting", self._cluster.host_wait_seconds)

    def _send_in_place(self, operator: Any, args: Sequence[Any]) -> None:
        """Note an even all-to-all, a send or a receive. Each receive follows its batch's sends."""
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        name = dist.ProcessGroup.unbox(boxed).group_name
        group = self._groups[name][1]
        if operator is _in_place.send:
            self._occupy(name, args[0][0].nbytes, "shift")
        elif operator is _in_place.recv_:
            self._expect(args[0][0], self._link_is_free[group.ranks])
        else:
            sent = args[1].nbytes * (group.size - 1) // group.size
            self._expect(args[0], self._occupy(name, sent, "all_to_all"))

    def _occupy(self, name: str, sent: int, pattern: Pattern) -> float:
        """Queue bytes on a group's link, and return when they will have arrived."""
        axis, group = self._groups[name]
        self.sent[axis] += self._repeats * sent
        start = max(self._clock, self._link_is_free[group.ranks])
        end = start + self._cluster.send_seconds(sent, group.ranks, pattern)
        self._link_is_free[group.ranks] = end
        return end

    def _expect(self, received: Tensor, arrival: float, sent: Tensor | None = None) -> None:
        self._transfers[received.untyped_storage()._cdata] = _Transfer(arrival, sent)

    def _wait(self, tensors: Iterable[Tensor]) -> None:
        """Not every wait is an operator, so a tensor counts as awaited when it is first read."""
        for x in tensors:
            if transfer := self._transfers.pop(x.untyped_storage()._cdata, None):
                self._spend("waiting", max(transfer.arrival - self._clock, 0.0))


def _attention_flops(q: Tensor, k: Tensor, is_causal: bool) -> float:
    return (2.0 if is_causal else 4.0) * q.numel() * k.shape[2]


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [x for inner in nested for x in inner if isinstance(x, Tensor)]
