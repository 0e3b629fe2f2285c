"""What a device provides to multiply groups of rows by a matrix each. Internal."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor


class Groups(NamedTuple):
    """Which rows belong together. A fused kernel gets `on_device`, and a loop gets `on_host`."""

    on_device: Tensor | None  # from the kernel's `encode`
    on_host: tuple[int, ...] | None  # the number of rows in each group


class GroupedKernel(ABC):
    """The two products from which the forward pass and both gradients are made.

    They run outside autograd, on tensors of one dtype with any strides. A fused kernel gets at
    least two groups and no empty tensor, but a group may have no rows.
    """

    most_groups: int

    def encode(self, counts: Tensor) -> Tensor:
        """Return the groups as the operator reads them, without waiting for the device."""
        return counts

    @abstractmethod
    def multiply(self, x: Tensor, weight: Tensor, groups: Groups, transpose: bool) -> Tensor:
        """Return `x[group] @ weight[i]` for all groups, or with `weight[i].T` if `transpose`."""

    @abstractmethod
    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        """Return the stack of `left[group].T @ right[group]`, with zeros for an empty group."""
