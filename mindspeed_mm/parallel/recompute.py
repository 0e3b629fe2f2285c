"""Recomputation that keeps the one result that is dear to compute again: attention's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

Kept = list[Tensor]  # a kernel's output and log-sum-exp; empty until it has run
KeptResults = dict[Hashable, Kept]  # those of one attention call, by heads and rows


class _Keeper:
    """Gives the n-th attention call of a function the same results on every pass through it."""

    def __init__(self) -> None:
        self._results: dict[int, KeptResults] = defaultdict(lambda: defaultdict(list))

    def __enter__(self) -> None:
        self._calls, self._outer = 0, _keeper.set(self)
        self._saver = _current_saver()

    def __exit__(self, *_: object) -> None:
        _keeper.reset(self._outer)

    def kept_results(self) -> KeptResults | None:
        if _current_saver() is not self._saver:
            return None  # an inner checkpoint, whose second pass will run without this keeper
        self._calls += 1
        return self._results[self._calls]


def _current_saver() -> object:
    """Return the hook that takes the tensors saved for backward. Each checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


_keeper: ContextVar[_Keeper | None] = ContextVar("keeper", default=None)


def kept_results() -> KeptResults | None:
    """Return where the attention call that starts now keeps its results, if it is to keep them."""
    keeper = None if torch.compiler.is_compiling() else _keeper.get()
    return None if keeper is None else keeper.kept_results()


def recompute(
    function: Callable[..., T], *args: Any, keep_attention: bool = True, **kwargs: Any
) -> T:
    """Call `function`, and run it again in backward instead of saving its activations.

    With `keep_attention`, the second run skips the attention kernels and the ring, for the price
    of one saved activation per attention layer. Attention that has dropout or a trained mask, is
    being compiled, or is inside a further checkpoint, runs again all the same.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if not keep_attention or torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    keeper = _Keeper()

    def keeping(*args: Any, **kwargs: Any) -> T:
        with keeper:
            return function(*args, **kwargs)

    return checkpoint(keeping, *args, use_reentrant=False, **kwargs)
