"""The paged KV cache of one layer. Internal."""

import torch
from torch import Tensor

from .devices import Device


class PagedCache:
    """The keys and values that one layer has computed so far, stored in blocks of tokens.

    Token `i` of block `n` is in slot `n * block_size + i`. The caller decides which blocks belong
    to which sequence, and says so in a `PagedPlan`.

    Args:
        num_blocks: How many blocks to allocate, for all sequences together.
        block_size: The tokens in one block. See `preferred_block_size`.
        num_key_value_heads: The key/value heads on this rank, `hk`.
        head_dim: The width of one head, `e`.
        dtype: The dtype in which keys and values are stored.
        device: Where they are stored.

    Attributes:
        keys: `[num_blocks, block_size, hk, e]`.
        values: Shaped like `keys`.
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
        """Store the keys and values of `t` tokens.

        Args:
            slots: `[t]` in int64, the slot of each token.
            k: `[t, hk, e]`, in the dtype of the cache.
            v: Shaped like `k`.
        """
        self._key_slots.index_copy_(0, slots, k)
        self._value_slots.index_copy_(0, slots, v)

    def read(self, slots: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return the keys and the values of `t` tokens, each as `[t, hk, e]`.

        Args:
            slots: `[t]`, the slot of each token, which gives copies. A slice gives views.
        """
        if isinstance(slots, slice):
            return self._key_slots[slots], self._value_slots[slots]
        return self._key_slots.index_select(0, slots), self._value_slots.index_select(0, slots)
