"""Keep an in-place edit from being lost.

On one device, a tensor and its views share their memory. Here they may not: a view may have been
gathered, or a rank may have copied its slice to reshape it. After an edit to one of such a pair,
the other is stale, and reading it is refused. The ranks keep the same records, so all of them
refuse.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mindspeed_mm.backends.torch_internals import version_of


@dataclass
class _Family:
    """Tensors that may share their memory on one device.

    Attributes:
        source: the replicated tensor that the first of them was sharded from, if any.
    """

    edits: int = 0
    source: Tensor | None = None

    @property
    def clock(self) -> tuple[int, int]:
        counted = self.source is not None and not self.source.is_inference()
        return self.edits, version_of(self.source) if self.source is not None and counted else 0


class Aliases:
    """The record that tensors have in common if they share their memory on every rank."""

    def __init__(
        self, family: _Family | None = None, write_back: Callable[[], object] | None = None
    ) -> None:
        self._family = family or _Family()
        self._write_back = write_back
        self._seen = self._family.clock

    @classmethod
    def of_shard(cls, source: Tensor, write_back: Callable[[], object]) -> Aliases:
        """Return the record of a copied slice of `source`, to which `write_back` brings an edit."""
        return cls(_Family(source=source), write_back)

    def relative(self) -> Aliases:
        """Return the record of a tensor that may be a view of these on one device, but not here."""
        return Aliases(self._family)

    @property
    def is_stale(self) -> bool:
        return self._seen != self._family.clock

    @property
    def was_edited(self) -> bool:
        return self._family.edits > 0

    @property
    def can_be_edited(self) -> bool:
        """False if an edit could not reach the replicated source, whose readers we do not see."""
        return self._family.source is None or self._write_back is not None

    def note_edit(self) -> None:
        if self._write_back is not None:
            self._write_back()
        self._family.edits += 1
        self._seen = self._family.clock
