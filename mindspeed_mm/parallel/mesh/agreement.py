"""Small messages between the ranks' hosts, so that one rank's error is every rank's error.

Internal.
"""

from __future__ import annotations

import builtins
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import without_functorch

from .group import Group
from .liveness import MissingRankError, raise_if_rank_is_missing

T = TypeVar("T")

_HEADER_BYTES = 8
_USUAL_BYTES = 504  # a longer message takes a second round


def gather_results(
    group: Group, compute: Callable[[], T], device: torch.device | str = "cpu"
) -> list[T]:
    """Run `compute` on each rank and return all results, in the group's order.

    If it raises on any rank, this raises on all. Results go as JSON, in one collective.
    """
    if group.size == 1:
        return [compute()]
    failure = None
    try:
        message = json.dumps({"value": compute()})
    except MissingRankError:  # telling the others would be a second wait for the same rank
        raise
    except Exception as error:
        failure = error
        message = json.dumps({"error": _builtin_base(error).__name__, "text": str(error)})
    # torch.func would wrap the message in a tensor that has no bytes, and has no public switch.
    with without_functorch():
        packets = _all_gather_bytes(group, message.encode(), device)
    replies = [json.loads(packet) for packet in packets]
    if failure is not None:
        raise failure
    for rank, reply in zip(group.ranks, replies, strict=True):
        if "error" in reply:
            raise getattr(builtins, reply["error"])(f"On rank {rank}: {reply['text']}")
    return [reply["value"] for reply in replies]


def true_on_all(group: Group, flag: bool) -> bool:
    return flag if group.backend == "fake" else all(gather_results(group, lambda: flag))


def all_reduce_(x: torch.Tensor, group: Group, operation: Any = dist.ReduceOp.SUM) -> None:
    """Reduce `x` in place, with an error that names a rank that does not come."""
    try:
        dist.all_reduce(x, operation, group.process_group)
    except RuntimeError as error:
        raise_if_rank_is_missing(error)
        raise


def require_same(group: Group, facts: Sequence[Mapping[str, Any]], remedy: str) -> None:
    """Raise if the ranks, which have gathered their `facts`, differ in any of them."""
    for name in dict.fromkeys(name for fact in facts for name in fact):
        values = [fact.get(name) for fact in facts]
        if any(value != values[0] for value in values):
            raise ValueError(
                f"The {name} differs between ranks: {values} on ranks {list(group.ranks)}. {remedy}"
            )


def _builtin_base(error: Exception) -> type:
    """Return the closest built-in class of `error` that can be raised with a message alone."""
    plain = (c for c in type(error).__mro__ if c.__module__ == "builtins")
    return next(c for c in plain if not issubclass(c, UnicodeError) and "Group" not in c.__name__)


def _all_gather_bytes(
    group: Group, data: bytes, device: torch.device | str, room: int = _USUAL_BYTES
) -> list[bytes]:
    packet = len(data).to_bytes(_HEADER_BYTES, "little") + data[:room].ljust(room)
    sent = torch.frombuffer(bytearray(packet), dtype=torch.uint8).to(device).repeat(group.size, 1)
    received = torch.empty_like(sent)
    try:
        # One hop, where an all-gather would go round a ring.
        dist.all_to_all_single(received, sent, group=group.process_group)
    except RuntimeError as error:
        raise_if_rank_is_missing(error)
        raise
    by_rank = dict(zip(sorted(group.ranks), received.cpu().numpy(), strict=True))
    packets = [by_rank[rank].tobytes() for rank in group.ranks]
    sizes = [int.from_bytes(packet[:_HEADER_BYTES], "little") for packet in packets]
    if max(sizes) > room:
        return _all_gather_bytes(group, data, device, max(sizes))
    return [packet[_HEADER_BYTES:][:size] for packet, size in zip(packets, sizes, strict=True)]
