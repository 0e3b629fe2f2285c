"""MindSpeed-MM's name for the grouped matmul of a mixture of experts."""

from torch import Tensor

from mindspeed_mm.backends import grouped_matmul

__all__ = ["npu_group_gemm"]


def npu_group_gemm(x: Tensor, weight: Tensor, group_list: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix. Despite the name, it runs on every device.

    It is `mindspeed_mm.backends.grouped_matmul`, and has gradients for `x` and `weight`.

    Args:
        x: `[rows, in]`, sorted by expert. The result is `[rows, out]`.
        weight: `[experts, in, out]`.
        group_list: `[experts]`, the number of rows of each expert, not the cumulative ends.
    """
    return grouped_matmul(x, weight, group_list)
