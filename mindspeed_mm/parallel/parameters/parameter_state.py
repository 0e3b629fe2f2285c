"""The part of a parameter's record that lasts from call to call: how far its gradient is reduced.

Averaging a gradient again changes nothing but the time. So a gradient counts as reduced only on
evidence: it is still the tensor that was reduced, and autograd has not computed another since.

Internal.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor

from mindspeed_mm.backends.torch_internals import has_gradient_hook, sparse_values, version_of

from .pieces import local_piece


class Left(IntEnum):
    """What a gradient has yet to be averaged over."""

    NOTHING = 0
    TP = 1  # DDP or FSDP has done the rest
    EVERYTHING = 2


class ParameterState:
    """It is an attribute of the parameter, where an optimizer's hook can find it.

    A weak reference to a parameter or its gradient would stop `Module.to` from swapping them.

    Attributes:
        is_clipped: whether clipping has used the reduced gradient.
        is_spent: whether an optimizer has used it.
        is_placeholder: whether the gradient is only zeros that a wrapper needs for an unused one.
        is_held_back: whether FSDP holds a gradient that it was told not to reduce yet.
        overflowed: says if this rank's shard was not finite before any overflow was spread.
        replaced_by: the call that gave the model another parameter in place of this one.
    """

    def __init__(self) -> None:
        self.is_clipped = self.is_spent = self.is_placeholder = self.is_held_back = False
        self.overflowed: Callable[[], bool] = bool
        self.replaced_by: str | None = None
        self._left, self._computed, self._accumulated = Left.EVERYTHING, True, True
        self._storage: weakref.ref | None = None
        self._version = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # so that `torch.load` takes a saved parameter as mere weights

    def __call__(self, _: Tensor) -> None:
        """The hook for a new gradient. Unlike one after accumulation, `autograd.grad` runs it."""
        self._computed, self.is_placeholder = True, False

    def _after_accumulation(self, _: Tensor) -> None:
        self._accumulated = True

    __torch_unserializable__ = True  # `torch.save` need not warn that it leaves the hook out

    def watch(self, tensor: Tensor) -> None:
        """Notice new gradients of the parameter, or of FSDP's gathered copy, frozen or not."""
        if not has_gradient_hook(tensor, self):
            trains = tensor.requires_grad
            tensor.requires_grad_().register_hook(self)
            tensor.register_post_accumulate_grad_hook(self._after_accumulation)
            tensor.requires_grad_(trains)

    def record_progress(self, parameter: Tensor, left: Left) -> None:
        """Record that the parameter's present gradient, if any, has only `left` to be averaged."""
        self.watch(parameter)
        self._left = left
        self._computed = self._accumulated = self.is_clipped = self.is_spent = False
        if (grad := parameter.grad) is not None:
            self._storage, self._version = weakref.ref(_storage(grad)), _version(grad)

    def left_to_reduce(self, grad: Tensor, after_unscaling: bool = False) -> Left:
        """Return what may be left to do.

        Args:
            after_unscaling: whether to take a change in place, between the reduction and the first
                use, for one that all ranks have made alike.
        """
        if self._computed or self.is_spent or not self._has_storage_of(grad):
            return Left.EVERYTHING
        trusted = after_unscaling and self._left == Left.NOTHING and not self.is_clipped
        return self._left if trusted or _version(grad) == self._version else Left.EVERYTHING

    def surely_left(self, grad: Tensor) -> Left:
        """Return what is left for certain. A user may scale or replace a reduced gradient."""
        changed = not self._has_storage_of(grad) or _version(grad) != self._version
        is_new = self._accumulated or (self._computed and self.is_spent and changed)
        return Left.EVERYTHING if is_new else self._left

    def _has_storage_of(self, grad: Tensor) -> bool:
        return self._storage is not None and self._storage() is _storage(grad)


def state_of(parameter: Tensor) -> ParameterState:
    state = vars(parameter).get("_state")
    if not isinstance(state, ParameterState):
        state = vars(parameter)["_state"] = ParameterState()
    return state


def _storage(grad: Tensor) -> Any:
    return (sparse_values(grad) if grad.is_sparse else local_piece(grad)).untyped_storage()


def _version(grad: Tensor) -> int:
    return version_of(grad) + version_of(local_piece(grad))
