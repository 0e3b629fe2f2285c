"""Which of the caller's tensors a function has read, so that it is not repeated on changed ones.

Autograd checks the tensors that it saves. A checkpoint saves only its positional arguments, and
reads masks, document borders and rotary tables again from wherever the function finds them.

Internal.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from .torch_internals import base_of, version_of

_recorders: ContextVar[tuple[Reads, ...]] = ContextVar("recorders", default=())


def note_read(*tensors: object) -> None:
    """Tell the recomputed functions around this call that their results depend on these tensors."""
    if not torch.compiler.is_compiling():
        for reads in _recorders.get():
            reads.add(*tensors)


class Reads:
    """Tensors with their versions. It keeps none alive, and touches no device.

    A version counts the writes in place to a tensor and its views.
    """

    def __init__(self) -> None:
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []

    def add(self, *tensors: object) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not tensor.is_inference():  # which has no version
                base = base_of(tensor)
                self._versions.append((weakref.ref(base), version_of(base)))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Take the notes of a block. A tensor that the block itself writes to is its own affair."""
        token = _recorders.set((*_recorders.get(), self))
        try:
            yield
        finally:
            _recorders.reset(token)
        written = {id(tensor) for tensor in self._changed()}
        self._versions = [each for each in self._versions if id(each[0]()) not in written]

    def check_unchanged(self) -> None:
        for tensor in self._changed():
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} and dtype {tensor.dtype} has been "
                "modified by an inplace operation since the forward pass, but backward reads it "
                "again to recompute that pass. Give each forward pass a tensor of its own, such "
                "as `buffer.clone()`, or change it after backward."
            )

    def _changed(self) -> Iterator[Tensor]:
        for reference, version in self._versions:
            if (tensor := reference()) is not None and version_of(tensor) != version:
                yield tensor
