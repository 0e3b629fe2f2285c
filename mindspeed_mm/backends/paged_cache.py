"""The paged KV cache of one layer, and the plan of one generation step over such caches.

Internal.
"""

import torch
from torch import Tensor

from .devices import Device


class PagedCache:
    """One layer's `keys` and `values`, each [num_blocks, block_size, Nk, D].

    Token `i` of block `b` is in slot `b * block_size + i`.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        num_key_value_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype,
        device: Device,
    ) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        shape = (num_blocks, block_size, num_key_value_heads, head_dim)
        # A device kernel may load the unused end of a block, where a NaN would spread. The CPU
        # reads only what was written, and untouched memory costs it nothing.
        allocate = torch.empty if torch.device(device).type == "cpu" else torch.zeros
        self.keys = allocate(shape, dtype=dtype, device=device)
        self.values = allocate(shape, dtype=dtype, device=device)
        self._key_slots, self._value_slots = self.keys.flatten(0, 1), self.values.flatten(0, 1)

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Store [T, Nk, D] keys and values."""
        self._key_slots.index_copy_(0, slots, k)
        self._value_slots.index_copy_(0, slots, v)

    def read(self, slots: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return [T, Nk, D] keys and values. A slice gives views."""
        if isinstance(slots, slice):
            return self._key_slots[slots], self._value_slots[slots]
        return self._key_slots.index_select(0, slots), self._value_slots.index_select(0, slots)
