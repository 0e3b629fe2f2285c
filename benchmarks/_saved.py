"""Count the memory that a forward pass keeps for backward."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def saved_bytes(model: nn.Module, forward: Callable[[], Tensor]) -> int:
    """Add up the storages that autograd saves, other than the weights. It also runs backward."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = forward()
    y.sum().backward()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)
