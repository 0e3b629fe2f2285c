"""Make the ranks' copies of a model's inputs act as one."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import pytree, version_of
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.consistency.checksums import Checksum, checksum
from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.exchanges.linear_maps import linear_map
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.replicated import ReplicatedInputs, can_talk
from mindspeed_mm.parallel.reports import RANDOM_STATE
from mindspeed_mm.random.seeds import generator_fingerprint

from .tensors.tracked import Tracked

_SAMPLE = 16  # elements of each weight, enough to tell two initializations apart


class Agreement:
    """Raises on all ranks if they do not make the same call of one module."""

    def __init__(self, module: nn.Module, parallel: ParallelContext) -> None:
        self._module, self._parallel = module, parallel
        self._inputs, self._has_compared_weights = ReplicatedInputs(), False

    @contextmanager
    def around(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Compare the inputs first, and afterwards any generator that the call has used."""
        module, parallel = self._module, self._parallel
        before = _generators(parallel)
        facts = {"training mode": module.training, "gradient mode": torch.is_grad_enabled()}
        described = pytree.tree_map(_comparable, dict(inputs))
        by_rank = self._inputs.compare(parallel, described, lambda: (before, facts))
        if not self._has_compared_weights and can_talk(parallel):
            self._compare_weights()
            self._has_compared_weights = True
        yield
        after = _generators(parallel)
        for states, old, new in zip(zip(*by_rank, strict=True), before, after, strict=True):
            if old != new and len(set(states)) > 1:
                raise ValueError(
                    f"{type(module).__name__} drew random numbers, but the {RANDOM_STATE} differed "
                    f"between the ranks {list(parallel.groups.replica_host.ranks)}."
                )

    def _compare_weights(self) -> None:
        samples = _sampled_weights(self._module, self._parallel.device)
        first, *others = self._parallel.gather_reports(lambda: (samples, {}))
        for other in others:
            for name in sorted(first.keys() & other.keys()):
                if not Checksum(*first[name]).matches(Checksum(*other[name])):
                    raise ValueError(
                        f"The weight {name} of {type(self._module).__name__} differs between the "
                        f"ranks {list(self._parallel.groups.replica_host.ranks)}. Give them the "
                        "same seed before you build the model or add an adapter."
                    )


def _sampled_weights(module: nn.Module, device: torch.device) -> dict[str, Checksum]:
    """Read a few elements of each weight, in one copy. Sharded or offloaded ones are left out."""
    samples = {
        name: x.detach()[(0,) * (x.ndim - 1)].flatten()[:_SAMPLE]
        for name, x in module.named_parameters()
        if type(x) is nn.Parameter and x.is_floating_point() and x.numel() and x.device == device
    }
    if not samples:
        return {}
    joined = torch.cat([x.float() for x in samples.values()]).cpu()
    on_host = joined.split([len(x) for x in samples.values()])
    return {name: checksum(x, read=True) for name, x in zip(samples, on_host, strict=True)}


def _comparable(x: Any) -> Any:
    if isinstance(x, torch.Generator):
        return f"a generator in the state {_fingerprint(x.get_state())}"
    return str(list(x.shape)) if isinstance(x, Tracked) else x


def _generators(parallel: ParallelContext) -> list[str]:
    state = backends.device_rng_state(parallel.device)
    return [generator_fingerprint(), "" if state is None else _fingerprint(state)]


def _fingerprint(state: Tensor) -> str:
    return f"{zlib.crc32(state.numpy().data):08x}"


@contextmanager
def with_full_gradients(inputs: Any, group: Group) -> Iterator[Any]:
    """Average the inputs' gradients over the ranks, each of which would have only its own term.

    A model may edit a list or a dict for its caller, as a VAE does with its cache of frames. So
    those are not copied: their tensors are swapped until the block ends.
    """
    swapped: dict[int, tuple[Any, Any]] = {}  # by the id of the stand-in, which this keeps alive

    def swap(x: Any) -> Any:
        new = x
        if type(x) in (list, dict):
            _replace_items(x, swap)
            undo.callback(_replace_items, x, lambda item: swapped.get(id(item), (None, item))[1])
        elif type(x) is tuple:
            new = tuple(map(swap, x))
        elif isinstance(x, Tensor) and not isinstance(x, Tracked) and x.requires_grad:
            new = linear_map(x, Tensor.clone, lambda grad: all_reduce(grad / group.size, group))
            undo.callback(_pass_on_edit, new, version_of(new), x)
        swapped[id(new)] = new, x
        return new

    with ExitStack() as undo:
        yield swap(inputs) if torch.is_grad_enabled() else inputs


def _pass_on_edit(stand_in: Tensor, version: int, original: Tensor) -> None:
    if version_of(stand_in) != version:
        original.copy_(stand_in)


def _replace_items(container: Any, function: Callable[[Any], Any]) -> None:
    for key in container if isinstance(container, dict) else range(len(container)):
        container[key] = function(container[key])
