"""Make a model compute in float64 throughout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import is_in_place, pytree

from ._dtype_watch import DtypeWatch

aten = torch.ops.aten

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_DRAWS = (aten.rand, aten.randn, aten.rand_like, aten.randn_like)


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


def _writes_narrow(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    target = kwargs.get("out", args[0] if args else None)
    return is_in_place(func) and isinstance(target, Tensor) and target.dtype in _WIDER
