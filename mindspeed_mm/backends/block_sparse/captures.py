"""The values that a `mask_mod` takes from around it. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.reads import Reads
from mindspeed_mm.backends.torch_internals import pytree

from .evaluation import IndexingByTensors
from .table import BlockTable, MaskMod


class Captures:
    """The tensors and numbers that a `mask_mod` gives to operators now, found by one call of it."""

    def __init__(self, mask_mod: MaskMod, table: BlockTable) -> None:
        self._mask_mod, self._table = mask_mod, table
        self.values = self._find()
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self._reads = Reads()
        self._reads.add(*self.tensors)

    def check_unchanged(self) -> None:
        self._reads.check_unchanged()
        if list(map(_identity, self._find())) != list(map(_identity, self.values)):
            raise RuntimeError(
                "A variable that the block mask's mask_mod reads has been assigned anew since the "
                "forward pass, as in a loop, but backward calls the mask_mod again. Define each "
                "mask_mod inside a function that takes such values as arguments."
            )

    def _find(self) -> list[Any]:
        if not self._table.kinds.size:
            return []
        recorder, table = _Recorder(), self._table

        def recorded(index: Tensor) -> Tensor:
            recorder.own.append(index)
            with recorder:
                return self._mask_mod(index, index, index, index)

        visible = torch.vmap(recorded)(table.remembered("zero", lambda: table.on_device([0])))
        if visible.dtype != torch.bool:
            raise TypeError(
                f"The mask_mod returns {visible.dtype}. Return booleans, True for a visible key."
            )
        return recorder.captured


class _Recorder(IndexingByTensors):
    """Notes the operators' numbers, and those of their tensors that no earlier one has made."""

    def __init__(self) -> None:
        super().__init__()
        self.own: list[Any] = []
        self.captured: list[Any] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for value in pytree.tree_leaves((args, kwargs)):
            is_outside = isinstance(value, Tensor) and all(value is not x for x in self.own)
            if is_outside or isinstance(value, int | float):
                self.captured.append(value)
        result = super().__torch_function__(function, types, args, kwargs)
        self.own += pytree.tree_leaves(result)
        return result


def _identity(value: Any) -> Any:
    return ("tensor", id(value)) if isinstance(value, Tensor) else repr(value)
