"""Bring a tensor into the form that an operator needs. Internal."""

from __future__ import annotations

import torch
from torch import Tensor

from . import movement
from .aliases import Aliases
from .ownership import Ownership
from .tracked import REMEDY, Dispatcher, Sharded, Tracked


def full(x: Tensor) -> Tensor:
    """Return any tensor as a plain replicated one. For a sharded one, that counts as a gather."""
    if isinstance(x, Sharded):
        x.dispatcher.ledger.note_gather(x.shape)
        return gathered(x)
    return x.local if isinstance(x, Tracked) else x


def gathered(x: Sharded) -> Tensor:
    """Gather a tensor as a part of a rule, which is no reason to warn."""
    return movement.gather(x.local, x.sharded_dim, x.ownership, x.group)


def local_part(x: Tensor, dim: int, ownership: Ownership, rank: int) -> Tensor:
    """Return the slice that `ownership` gives this rank of any tensor's dim."""
    if isinstance(x, Sharded) and x.sharded_dim == dim:
        return movement.reshard(x.local, dim, x.ownership, ownership, x.group)
    return movement.positions_of(ownership, rank).of(full(x), dim)


def shard(x: Tensor, dim: int, dispatcher: Dispatcher) -> Sharded:
    """Shard a replicated tensor evenly. An in-place edit of the result reaches `x` too."""
    group = dispatcher.parallel.groups.cp
    ownership = Ownership.balanced(x.shape[dim], group.size)
    local = local_part(x, dim, ownership, group.rank)
    if not local.is_inference():  # a copy frees the rest of `x`; versions tell if `x` has changed
        local = local.clone()
    if isinstance(x, Tracked):
        return Sharded.of(local, dim, ownership, dispatcher, x.aliases.relative())

    def write_back() -> None:
        dispatcher.ledger.note_gather(x.shape)
        x.copy_(movement.gather(local, dim, ownership, group))

    return Sharded.of(local, dim, ownership, dispatcher, Aliases.of_shard(x, write_back))


def require_current(x: Tracked) -> None:
    if x.aliases.is_stale:
        x.dispatcher.ledger.refuse(
            "reads a tensor that may share its memory with one that was edited in place since. On "
            "several ranks the two are separate, so the edit would be lost. Use the out-of-place "
            "form of the edit, or read the edited tensor instead."
        )


def note_edit(x: Tracked) -> None:
    """Call this after `x.local` was edited in place."""
    if not x.aliases.can_be_edited:
        x.dispatcher.ledger.refuse(
            "edits in place a reshaped or gathered view of a block's input. The edit cannot reach "
            f"that input. Use the out-of-place form of the operator. Or: {REMEDY}"
        )
    x.aliases.note_edit()


def view_or_copy(
    x: Sharded, local: Tensor, dim: int | None = None, ownership: Ownership | None = None
) -> Sharded:
    """Wrap a result that one device makes as a view of `x` or as a copy, depending on the strides.

    A slice of one position, or of none, can be viewed where the full tensor cannot. An edit of
    such a view would spoil what autograd has saved of `x`, and backward would fail on some ranks.
    """
    if x.local.shape[x.sharded_dim] <= 1 and torch.is_grad_enabled():
        local = local.clone()
    return x.result(local, dim, ownership, x.aliases.relative())


def never_empty(local: Tensor, dim: int) -> Tensor:
    """Give a rank without positions a dummy one, since many kernels refuse an empty tensor.

    The rank then runs the same operators as the others, and `without_dummy` drops the result.
    """
    if local.shape[dim]:
        return local
    return torch.cat([local, filler(local, dim, 1, 1)], dim)


def without_dummy(result: Tensor, dim: int, x: Sharded) -> Tensor:
    return result if x.local.shape[x.sharded_dim] else result.narrow(dim, 0, 0)


def filler(like: Tensor, dim: int, size: int, value: float) -> Tensor:
    return like.new_full((*like.shape[:dim], size, *like.shape[dim + 1 :]), value)
