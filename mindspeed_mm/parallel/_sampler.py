"""Batches that are the same in every layout."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sized

import numpy as np

from .context import ParallelContext, get_parallel_context

_VERSION = 1


class GlobalBatchSampler:
    """A `batch_sampler` for a `DataLoader` that gives the same global batches in every layout.

    Each data-parallel replica gets one contiguous slice of each global batch. All ranks of a
    replica get the same indices. It needs no communication. The samples that do not fill a last
    batch are left out of that epoch.

    Args:
        data: The dataset, or its length.
        global_batch_size: The samples of one forward pass, over all replicas. It must be a multiple
            of `dp_size`.
        shuffle: Whether each epoch has a random order of its own.
        seed: The seed of those orders. Give every rank the same.
        parallel: The context. The default is the current one.
    """

    def __init__(
        self,
        data: Sized | int,
        global_batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        parallel: ParallelContext | None = None,
    ) -> None:
        self._parallel = get_parallel_context() if parallel is None else parallel
        self._samples = len(data) if isinstance(data, Sized) else operator.index(data)
        replicas = self._parallel.dp_size
        if not 1 <= global_batch_size <= self._samples or global_batch_size % replicas:
            raise ValueError(
                f"global_batch_size={global_batch_size} must be a multiple of the {replicas} "
                f"data-parallel replica(s), and from 1 to the {self._samples} samples."
            )
        if seed < 0:
            raise ValueError(f"seed={seed} must not be negative.")
        self._batch_size, self._shuffle, self._seed = global_batch_size, shuffle, seed
        self._position = 0

    def __len__(self) -> int:
        """Return the number of batches in a full epoch."""
        return self._samples // self._batch_size

    def __iter__(self) -> Iterator[list[int]]:
        """Yield this replica's indices for each remaining batch of the current epoch."""
        self._parallel.check_usable()
        epoch, first = divmod(self._position, len(self))
        order = np.arange(self._samples)
        if self._shuffle:  # numpy promises that this generator's stream never changes
            np.random.RandomState([self._seed, epoch]).shuffle(order)
        batches = order[: len(self) * self._batch_size].reshape(
            len(self), self._parallel.dp_size, -1
        )
        for batch in batches[first:, self._parallel.dp_rank]:
            self._position += 1
            yield batch.tolist()

    def seek(self, batches: int) -> None:
        """Continue after this many batches, counted from the start of the first epoch."""
        if batches < 0:
            raise ValueError(f"batches={batches} must not be negative.")
        self._position = batches

    def set_epoch(self, epoch: int) -> None:
        """Continue at the start of an epoch. After a complete pass, that happens by itself."""
        self.seek(epoch * len(self))

    def state_dict(self) -> dict[str, int]:
        """Return the position, with the settings that it depends on.

        A loader with workers reads ahead, so the position is then too far on. In that case, save
        your own count of batches and pass it to `seek`.
        """
        return self._identity() | {"position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue at the position in a `state_dict()`, which may come from another layout.

        It raises `ValueError` if the dataset's length, the batch size, `shuffle` or `seed` differs
        from the saved one.
        """
        for name, value in self._identity().items():
            if state.get(name) != value:
                raise ValueError(
                    f"The saved sampler has {name}={state.get(name)}, but this one {value}, so "
                    "the batches would differ. Build it as before, or choose a position by seek()."
                )
        self.seek(state["position"])

    def _identity(self) -> dict[str, int]:
        return {
            "version": _VERSION,
            "samples": self._samples,
            "global_batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }
