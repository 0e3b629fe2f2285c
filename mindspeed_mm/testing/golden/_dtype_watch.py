"""Watch which dtypes the operators of a model compute in."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import TorchDispatchMode

# Operators at which one rounding can make a large difference: to the derivative, or to the result.
_KINKS = {
    *("relu", "leaky_relu", "_prelu_kernel", "hardtanh", "hardswish", "hardsigmoid", "abs", "max"),
    *("min", "clamp", "clamp_min", "clamp_max", "max_pool2d_with_indices"),
    "max_pool3d_with_indices",
}
_STEPS = {"threshold", "sign", "round", "argmax", "argmin", "topk", "sort", "max.dim", "min.dim"}

Discontinuities = Literal["nothing", "gradients", "outputs too"]


class DtypeWatch(TorchDispatchMode):
    """Reports the dtype of each operator's result. So it sees an autocast that leaves no trace.

    Attributes:
        discontinuities: what one rounding can change by a lot. That is the gradients after a ReLU,
            and the outputs too after a top-k.
    """

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[torch.dtype], None]) -> None:
        super().__init__()
        self._note = note
        self.discontinuities: Discontinuities = "nothing"

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _is_view(func):
            return func(*args, **kwargs or {})
        self._note_discontinuities(func, args)
        result = self._compute(func, args, kwargs or {})
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor):
            self._note(first.dtype)
        return result

    def _compute(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _note_discontinuities(self, func: Any, args: tuple) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            names = {func.__name__, func.__name__.partition(".")[0].removesuffix("_")}
            if names & _STEPS:
                self.discontinuities = "outputs too"
            elif names & _KINKS and self.discontinuities == "nothing":
                self.discontinuities = "gradients"


def _is_view(func: Any) -> bool:
    return getattr(func, "is_view", False)
