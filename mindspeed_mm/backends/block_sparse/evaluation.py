"""Call a `mask_mod`, which is written for one score, on many at once. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .table import MaskMod


class IndexingByTensors(TorchFunctionMode):
    """Keeps torch 2.9 from reading the index of `table[query]` as a number, which vmap refuses."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            indices = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if indices and all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], indices)
        return function(*args, **(kwargs or {}))


def hidden_scores(
    mask_mod: MaskMod, samples: range, heads: range, rows: range, keys: Tensor
) -> Tensor:
    """Return [b or 1, h or 1, rows, keys], True where a `mask_mod` hides a key."""

    def of_one_score(*index: Tensor) -> Tensor:
        with IndexingByTensors():
            return mask_mod(*index)

    of_all: Callable[..., Tensor] = of_one_score
    for dim in reversed(range(4)):
        of_all = torch.vmap(of_all, tuple(0 if each == dim else None for each in range(4)))
    indices = [torch.arange(x.start, x.stop, device=keys.device) for x in (samples, heads, rows)]
    visible = of_all(*indices, keys)
    for dim in (0, 1):  # vmap expands along what the function does not read
        visible = visible.narrow(dim, 0, 1) if visible.stride(dim) == 0 else visible
    return visible.logical_not()
