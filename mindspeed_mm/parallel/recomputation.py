"""Recomputation that keeps attention's result, which is expensive to compute again. Internal."""

from __future__ import annotations

from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.backends import derivatives
from mindspeed_mm.backends.reads import Reads, note_read
from mindspeed_mm.backends.torch_internals import current_saver

T = TypeVar("T")

Kept = list[Tensor]  # a kernel's output and log-sum-exp; empty until it has run
KeptResults = dict[Hashable, Kept]  # those of one attention call, by heads and rows


class _AttentionCache:
    """Gives the n-th attention call of a function the same results on every pass through it."""

    def __init__(self) -> None:
        self._results: dict[int, KeptResults] = defaultdict(lambda: defaultdict(list))

    def __enter__(self) -> None:
        self._calls, self._outer = 0, _cache.set(self)
        self._saver = current_saver()

    def __exit__(self, *_: object) -> None:
        _cache.reset(self._outer)

    def kept_results(self) -> KeptResults | None:
        if current_saver() is not self._saver:
            return None  # an inner checkpoint, whose second pass will run without this cache
        self._calls += 1
        return self._results[self._calls]


_cache: ContextVar[_AttentionCache | None] = ContextVar("cache", default=None)


def kept_results() -> KeptResults | None:
    """Return where the attention call that starts now keeps its results, if it is to keep them."""
    cache = None if torch.compiler.is_compiling() else _cache.get()
    return None if cache is None else cache.kept_results()


def recompute(
    function: Callable[..., T], *args: Any, keep_attention: bool = True, **kwargs: Any
) -> T:
    """Return `function(*args, **kwargs)`, and call it again in backward to save memory.

    It takes the place of `torch.utils.checkpoint.checkpoint`. The collectives in `function` are
    repeated too, so all ranks of a replica must recompute the same calls.

    Backward raises if a tensor among the arguments was changed in place in the meantime. So it does
    for a mask or a table that a layer has read.

    Args:
        function: A module or a function whose activations are not to be kept.
        *args: Its positional arguments.
        keep_attention: Whether the second call skips the attention kernels and the ring. That costs
            one saved activation for each attention layer. Attention is still repeated if it has
            dropout or a trained mask, is being compiled, or is inside a further checkpoint.
        **kwargs: Its keyword arguments.
    """
    # A transform has ended by the time of backward, so its pass could not be repeated.
    if not torch.is_grad_enabled() or derivatives.is_transformed():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    args = tuple(map(_with_usual_strides, args))
    return checkpoint(_Repeatable(function, keep_attention), *args, use_reentrant=False, **kwargs)


def _with_usual_strides(x: Any) -> Any:
    """FSDP views a block's inputs in the first pass only, which resets the stride of a dim of 1.

    A matmul by a frozen weight looks at that stride, and would save other tensors the second time.
    """
    is_affected = (
        type(x) is Tensor and x.requires_grad and 1 in x.shape and x.layout == torch.strided
    )
    return x.view_as(x) if is_affected else x


class _Repeatable:
    """A function whose later calls compute what the first one did, or raise."""

    def __init__(self, function: Callable[..., Any], keep_attention: bool) -> None:
        self._function, self._cache = (
            function,
            _AttentionCache() if keep_attention else nullcontext(),
        )
        self._plain, self._reads = derivatives.plain_operators_enabled(), Reads()
        self._others: tuple[list[Any], dict[str, Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._others is None:
            with self._reads.recording():
                # The checkpoint saves, checks and hands back the positional tensors itself.
                others = [None if isinstance(arg, Tensor) else arg for arg in args]
                self._others = _snapshot((others, kwargs))
                with self._cache:
                    return self._function(*args, **kwargs)
        self._reads.check_unchanged()
        others, kwargs = _snapshot(self._others)
        pairs = zip(args, others, strict=True)
        arguments = [arg if isinstance(arg, Tensor) else other for arg, other in pairs]
        with self._cache, derivatives.plain_operators(self._plain):
            return self._function(*arguments, **kwargs)


def _snapshot(value: Any) -> Any:
    """Copy an argument's lists and dicts, which the caller may refill, and note its tensors."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(_snapshot, value))
    if kind is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        note_read(value)
    elif isinstance(value, dict | UserDict):
        _snapshot(list(value.values()))
    elif isinstance(value, list | tuple):
        _snapshot(list(value))
    elif is_dataclass(kind):
        _snapshot([getattr(value, field.name, None) for field in fields(value)])
    return value
