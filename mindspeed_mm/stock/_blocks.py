"""Find where a stock model's activations are to be sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LEAST_CONVOLUTIONS = 3  # a transformer may have one or two in front of its blocks


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose first input is to be sharded.

    A convolutional network is a block as a whole. Its stages are blocks too, so that what an
    operator without a rule has gathered is soon sharded again.
    """
    declared = {
        name
        for module in model.modules()
        for attribute in ("_repeated_blocks", "_no_split_modules")
        for name in getattr(module, attribute, None) or ()
    }
    networks = [part for part in halves(model) or [model] if _is_convolutional_network(part)]
    # Beside blocks with attention, a list of two-layer MLPs more likely embeds a condition.
    entries = list(_list_entries(model, declared, 3)) or list(_list_entries(model, declared, 2))
    return networks + entries


def halves(model: nn.Module) -> list[nn.Module]:
    """Return the encoder and the decoder, if the model is a convolutional autoencoder."""
    parts = [getattr(model, name, None) for name in ("encoder", "decoder")]
    modules = [part for part in parts if isinstance(part, nn.Module)]
    return modules if len(modules) == 2 and any(map(_is_convolutional_network, modules)) else []


def _list_entries(module: nn.Module, declared: Collection[str], least: int) -> Iterator[nn.Module]:
    """Yield the outermost entries of lists that the library names, or that have `least` layers."""

    def is_declared(child: nn.Module) -> bool:
        return any(cls.__name__ in declared for cls in type(child).__mro__)

    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_callable(child):
            holds_declared = any(map(is_declared, list(child.modules())[1:]))
            looks_like_one = isinstance(module, nn.ModuleList) and len(_layers(child)) >= least
            if is_declared(child) or (looks_like_one and not holds_declared):
                yield child
                continue
        yield from _list_entries(child, declared, least)


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _layers(module: nn.Module) -> list[nn.Module]:
    """Return the modules that multiply by a matrix or a kernel, in the order of their creation."""

    def has_matrix(layer: nn.Module) -> bool:
        weight = getattr(layer, "weight", None)
        is_norm = "norm" in type(layer).__name__.lower()
        return isinstance(weight, Tensor) and weight.ndim > 1 and not is_norm

    return list(filter(has_matrix, module.modules()))


def _is_convolutional_network(module: nn.Module) -> bool:
    layers = _layers(module)
    overlapping = [x for x in layers if isinstance(x, _CONVOLUTIONS) and x.kernel_size > x.stride]
    return len(overlapping) >= _LEAST_CONVOLUTIONS and isinstance(layers[0], _CONVOLUTIONS)


@dataclass(frozen=True)
class Block:
    """How a block shards its first input.

    Attributes:
        dim: the user's choice, if any.
        is_network: whether it is a convolutional network, whose input is a signal of any form.
        channels: those of its first layer's input, if that layer is a convolution.
    """

    name: str
    dim: int | None
    is_network: bool
    channels: int | None

    @classmethod
    def of(cls, module: nn.Module, dim: int | None) -> Block:
        first = next(iter(_layers(module)), None)
        channels = first.in_channels if isinstance(first, _CONVOLUTIONS) else None
        if isinstance(first, nn.Conv1d) and first.groups > 1:  # in a recurrent layer, over tokens
            channels = None
        return cls(type(module).__name__, dim, _is_convolutional_network(module), channels)

    def dim_of(self, x: Tensor) -> int | None:
        """Return the longest dim that may hold positions, and of equals the last."""
        if self.dim is not None:
            if not -x.ndim <= self.dim < x.ndim:
                raise ValueError(
                    f"parallelize was given dim={self.dim}, but the first input of the block "
                    f"{self.name} has the shape {list(x.shape)}. Pass one of its dims."
                )
            return self.dim % x.ndim
        dims = list(range(x.ndim))
        if self.is_network or (x.ndim > 2 and x.shape[1] == self.channels):
            dims = dims[-2:] if x.ndim > 3 else dims[-1:]  # the height and the width, or time
        else:
            dims = dims[:-1]  # all but the features
        return max(reversed(dims), key=lambda dim: x.shape[dim], default=None)
