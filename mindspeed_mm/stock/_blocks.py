"""Find the modules of a stock model at which its activations are sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LEAST_CONVOLUTIONS = 3  # a transformer may have one or two in front of its blocks


def find_blocks(model: nn.Module) -> dict[nn.Module, bool]:
    """Return the blocks, each with whether it is convolutional.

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
    inside = {module for network in networks for module in network.modules()}
    entries = _list_entries(model, declared)
    blocks = {entry: entry in inside and is_convolutional(entry) for entry in entries}
    return dict.fromkeys(networks, True) | blocks


def halves(model: nn.Module) -> list[nn.Module]:
    """Return an autoencoder's encoder and decoder. Its own methods call them, many times for a video."""
    parts = [getattr(model, name, None) for name in ("encoder", "decoder")]
    modules = [part for part in parts if isinstance(part, nn.Module)]
    return modules if len(modules) == 2 and any(map(_is_convolutional_network, modules)) else []


def _list_entries(module: nn.Module, declared: Collection[str]) -> Iterator[nn.Module]:
    """Yield the outermost entries of lists that the library names, or that look like blocks."""

    def is_declared(child: nn.Module) -> bool:
        return any(cls.__name__ in declared for cls in type(child).__mro__)

    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_callable(child):
            inner = any(map(is_declared, list(child.modules())[1:]))
            looks_like_one = isinstance(module, nn.ModuleList) and len(_layers(child)) > 1
            if is_declared(child) or (looks_like_one and not inner):
                yield child
                continue
        yield from _list_entries(child, declared)


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _layers(module: nn.Module) -> list[nn.Module]:
    """Return the modules that multiply by a matrix or a kernel, in the order of their creation."""

    def has_matrix(layer: nn.Module) -> bool:
        weight = getattr(layer, "weight", None)
        is_norm = "norm" in type(layer).__name__.lower()
        return isinstance(weight, Tensor) and weight.ndim > 1 and not is_norm

    return list(filter(has_matrix, module.modules()))


def is_convolutional(block: nn.Module) -> bool:
    kinds = [isinstance(layer, _CONVOLUTIONS + _TRANSPOSED) for layer in _layers(block)]
    return 2 * sum(kinds) >= len(kinds) > 0


def _is_convolutional_network(module: nn.Module) -> bool:
    layers = _layers(module)
    overlapping = [x for x in layers if isinstance(x, _CONVOLUTIONS) and x.kernel_size > x.stride]
    starts_with_one = bool(layers) and isinstance(layers[0], _CONVOLUTIONS + _TRANSPOSED)
    return starts_with_one and len(overlapping) >= _LEAST_CONVOLUTIONS


def choose_dim(x: Tensor, convolutional: bool) -> int:
    """Return the longest dim that may hold positions. Of equals, it takes the last.

    That is the height or the width for a convolution, and any dim but the features otherwise.
    """
    dims = (
        range(max(x.ndim - 2, min(x.ndim - 1, 2)), x.ndim) if convolutional else range(x.ndim - 1)
    )
    return max(reversed(dims), key=lambda dim: x.shape[dim])
