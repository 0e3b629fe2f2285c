"""See the dtypes that a model computes in, and make it compute in float64 throughout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import TorchDispatchMode, is_in_place, pytree

aten = torch.ops.aten

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_DRAWS = (aten.rand, aten.randn, aten.rand_like, aten.randn_like)
# Operators at which one rounding can make a large difference: to the derivative, or to the result.
_KINKS = {
    *("relu", "leaky_relu", "_prelu_kernel", "hardtanh", "hardswish", "hardsigmoid", "abs", "max"),
    *("min", "clamp", "clamp_min", "clamp_max", "max_pool2d_with_indices"),
    "max_pool3d_with_indices",
}
_STEPS = {"threshold", "sign", "round", "argmax", "argmin", "topk", "sort", "max.dim", "min.dim"}

Jumps = Literal["nothing", "gradients", "outputs too"]


class DtypeWatch(TorchDispatchMode):
    """Reports the dtype of each operator's result. So it sees an autocast that leaves no trace.

    Attributes:
        jumps: what a rounding can make jump: gradients after a ReLU, and all after a top-k.
    """

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[torch.dtype], None]) -> None:
        super().__init__()
        self._note = note
        self.jumps: Jumps = "nothing"

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _is_view(func):
            return func(*args, **kwargs or {})
        self._note_jumps(func, args)
        result = self._compute(func, args, kwargs or {})
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor):
            self._note(first.dtype)
        return result

    def _compute(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _note_jumps(self, func: Any, args: tuple) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            names = {func.__name__, func.__name__.partition(".")[0].removesuffix("_")}
            if names & _STEPS:
                self.jumps = "outputs too"
            elif names & _KINKS and self.jumps == "nothing":
                self.jumps = "gradients"


class Widening(DtypeWatch):
    """Turns each request for a narrower dtype, such as `x.float()` in a norm, into float64.

    Processors differ in how they round in float32, and a small fault would hide behind that.

    Attributes:
        narrow: the narrower tensors that operators have read: tables that were computed earlier.
    """

    def __init__(self, note: Callable[[torch.dtype], None]) -> None:
        super().__init__(note)
        self.narrow: dict[int, Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with self:
                yield
        finally:
            torch.set_default_dtype(default)

    def _compute(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if getattr(func, "overloadpacket", None) in _DRAWS:  # float64 would draw other values
            return self._widened(func(*args, **kwargs | {"dtype": torch.float32}))
        if _writes_narrow(func, args, kwargs):
            return func(*args, **kwargs)
        args, kwargs = self._widened(args), {k: self._widened(v) for k, v in kwargs.items()}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if is_in_place(func):
                raise
        # It may have no float64 kernel, like a grouped matmul. Any other error comes again.
        args, kwargs = pytree.tree_map_only(Tensor, _in_float32, (args, kwargs))
        self._note(torch.float32)
        return pytree.tree_map_only(Tensor, _in_float64, func(*args, **kwargs))

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _WIDER:
                return value
            self.narrow[id(value)] = value
            return value.to(_WIDER[value.dtype])
        if type(value) in (tuple, list):
            return type(value)(map(self._widened, value))
        return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _in_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x


def _in_float64(x: Tensor) -> Tensor:
    return x.to(_WIDER.get(x.dtype, x.dtype))


def _is_view(func: Any) -> bool:
    return getattr(func, "is_view", False)


def _writes_narrow(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    target = kwargs.get("out", args[0] if args else None)
    return is_in_place(func) and isinstance(target, Tensor) and target.dtype in _WIDER
