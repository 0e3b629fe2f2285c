"""The peak of the live storages, as it would be if each traced block were there many times."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Block:
    """A traced block, which is the last of `repeats` equal ones."""

    repeats: int
    saved: int = 0  # the bytes that one of them keeps from forward to backward


@dataclass
class _Storage:
    size: int
    maker: Block | None
    alive: weakref.ref


class Storages:
    """From a block's forward to the end of its backward, the untraced ones hold what they saved."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        self._existing = {x.untyped_storage()._cdata for x in existing}
        self._live: dict[int, _Storage] = {}
        self._bytes = 0
        self._holding: frozenset[Block] = frozenset()
        self._peaks: dict[frozenset[Block], int] = defaultdict(int)
        self._inputs: list[tuple[Block, weakref.ref, int]] = []

    def add(self, x: Tensor, maker: Block | None) -> None:
        storage = x.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._live or key in self._existing:
            return
        self._live[key] = _Storage(size, maker, weakref.ref(storage, lambda _: self._free(key)))
        self._bytes += size
        self._peaks[self._holding] = max(self._peaks[self._holding], self._bytes)

    def _free(self, key: int) -> None:
        self._bytes -= self._live.pop(key).size

    def hold(self, block: Block) -> None:
        self._holding |= {block}

    def release(self, block: Block) -> None:
        self._holding -= {block}

    def pass_on(self, block: Block, inputs: Sequence[object], outputs: Sequence[Tensor]) -> None:
        """An output is the next block's input, so it counts as saved if this one's input is."""
        for x, y in zip(inputs, outputs, strict=False):
            if not isinstance(x, Tensor):  # a further output, such as a router's statistics
                continue
            self._live[y.untyped_storage()._cdata].maker = None
            self._inputs.append((block, weakref.ref(x.untyped_storage()), y.nbytes))

    def count_saved(self) -> None:
        """Call this between forward and backward, when only what was saved is alive."""
        for storage in list(self._live.values()):
            if storage.maker is not None:
                storage.maker.saved += storage.size
        for block, alive, size in self._inputs:
            block.saved += 0 if alive() is None else size

    @property
    def peak(self) -> int:
        return max(
            peak + sum((block.repeats - 1) * block.saved for block in blocks)
            for blocks, peak in self._peaks.items()
        )
