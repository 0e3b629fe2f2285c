"""Put off drawing a new model's matrices until it is known where they will be stored.

The model is built on the host. Its device and dtype are chosen afterwards.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_mm.backends.torch_internals import pytree

Fill = Callable[[Tensor], None]

# What can be asked of a weight that has no values yet.
_METADATA = [
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "is_meta", "requires_grad", "grad_fn")
]


class DeferredDraws(TorchFunctionMode):
    """Weights that hold no memory so far, each with the function that will fill it.

    One that a constructor reads or changes is drawn first, so deferring changes no value.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fills = WeakIdKeyDictionary()

    def defer(self, weight: Tensor, fill: Fill) -> None:
        weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        self._fills[weight] = fill

    def moved(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the values of any weight on `device`. A deferred one is drawn straight there."""
        if weight not in self._fills:
            return weight.detach().to(device, dtype)
        values = torch.empty(weight.shape, dtype=dtype, device=device)
        self._fills.pop(weight)(values)
        return values

    def draw_the_rest(self) -> None:
        for weight in list(self._fills):
            self._draw_in_place(weight)

    def _draw_in_place(self, weight: Tensor) -> None:
        weight.data = self.moved(weight, weight.device, weight.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            for argument in pytree.tree_leaves((args, kwargs)):
                if isinstance(argument, Tensor) and argument in self._fills:
                    self._draw_in_place(argument)
        return func(*args, **(kwargs or {}))


_current: ContextVar[DeferredDraws | None] = ContextVar("deferred_draws", default=None)


@contextmanager
def deferring(draws: DeferredDraws) -> Iterator[None]:
    token = _current.set(draws)
    try:
        with draws:
            yield
    finally:
        _current.reset(token)


def fill_or_defer(weight: Tensor, fill: Fill) -> None:
    if (draws := _current.get()) is None:
        fill(weight)
    else:
        draws.defer(weight, fill)
