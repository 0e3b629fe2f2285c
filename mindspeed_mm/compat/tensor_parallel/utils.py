"""Megatron's helper for the output of a fused layer."""

from __future__ import annotations

from torch import Tensor

__all__ = ["split_tensor_along_last_dim"]


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    """Split `[..., n d]` into `n` tensors of `[..., d]`.

    Args:
        tensor: such as the output of a `ColumnParallelLinear` with `stride=n`.
        num_partitions: `n`.
        contiguous_split_chunks: whether to return copies instead of views.
    """
    if num_partitions < 1 or tensor.shape[-1] % num_partitions:
        raise ValueError(
            f"{tensor.shape[-1]} features cannot be split into {num_partitions} equal parts. "
            f"Build the fused layer with stride={num_partitions}."
        )
    parts = tensor.tensor_split(num_partitions, -1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else parts
