"""What happens around the calls of a parallelized model's modules."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import in_backward, not_compiled, pytree
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.exchanges.linear_maps import identity, linear_map
from mindspeed_mm.parallel.replicated import ReplicatedInputs
from mindspeed_mm.parallel.reports import RANDOM_STATE
from mindspeed_mm.random.seeds import generator_fingerprint

from . import _transformers
from ._blocks import Block
from ._dispatcher import Dispatcher
from .tensors.operands import gathered, require_current, shard
from .tensors.tracked import Sharded, Tracked


class Passes:
    """The state of one model's forward passes. A pass is an outermost call of a wrapped module.

    Attributes:
        shards: False during a pass that runs replicated.
    """

    def __init__(self, parallel: ParallelContext) -> None:
        self.dispatcher = Dispatcher(parallel)
        self.is_running, self.shards = False, True


class Forward:
    """Stands in for the `forward` of a block, or of a module around one.

    A hook would not do, since PEFT calls a model's `forward` directly.
    """

    def __init__(self, module: nn.Module, passes: Passes, block: Block | None) -> None:
        self.__wrapped__: Callable[..., Any] = module.forward  # `generate` reads its signature
        self.__name__ = "forward"
        self._module, self._passes, self._block = module, passes, block
        self._inputs = ReplicatedInputs()
        self._was_outermost = False

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing calls a block again from backward, where no pass is running.
        if not in_backward():
            self._was_outermost = not self._passes.is_running
        if self._passes.is_running or not self._was_outermost:
            return self._call(args, kwargs)
        with self._as_pass(args, kwargs):
            parallel = self._passes.dispatcher.parallel
            args = tuple(_with_full_gradient(x, parallel) for x in args)
            kwargs = {name: _with_full_gradient(x, parallel) for name, x in kwargs.items()}
            return _replicated_result(self._call(args, kwargs))

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._block is None or not self._passes.shards:
            return self.__wrapped__(*args, **kwargs)
        if args:
            args = (self._sharded(args[0], self._block), *args[1:])
        elif name := self._first_keyword(kwargs):
            kwargs = kwargs | {name: self._sharded(kwargs[name], self._block)}
        ledger = self._passes.dispatcher.ledger
        ledger.blocks += 1
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            ledger.blocks -= 1

    def _first_keyword(self, kwargs: Mapping[str, Any]) -> str | None:
        return next((name for name in [*self._parameters, *kwargs] if name in kwargs), None)

    @cached_property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.__wrapped__).parameters)

    def _sharded(self, x: Any, block: Block) -> Any:
        if isinstance(x, Sharded) or not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        if (dim := block.dim_of(x)) is None:
            return x
        if isinstance(x, Tracked):
            require_current(x)
        return shard(x, dim, self._passes.dispatcher)

    @contextmanager
    def _as_pass(self, args: tuple, kwargs: Mapping[str, Any]) -> Iterator[None]:
        passes, dispatcher = self._passes, self._passes.dispatcher
        dispatcher.parallel.check_usable()
        inputs = {
            **dict(zip([*self._parameters, *map(str, range(len(args)))], args, strict=False)),
            **kwargs,
        }
        passes.shards = not _transformers.has_cache(inputs)
        if not passes.shards:
            dispatcher.ledger.warn_once(
                "cache",
                f"{type(self._module).__name__} was given a KV cache, as in generation. Such calls "
                "run replicated: the results are right, but no faster than on one device.",
            )
        dispatcher.records_gradients = torch.is_grad_enabled()
        with (
            self._agreeing(inputs),
            _transformers.symbolic_masks(dispatcher if passes.shards else None),
        ):
            passes.is_running = True
            try:
                yield
            finally:
                passes.is_running = False

    @contextmanager
    def _agreeing(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Raise on all ranks if they differ in their inputs, or in a generator that they use."""
        if in_backward():
            yield
            return
        parallel = self._passes.dispatcher.parallel
        described = pytree.tree_map_only(Tracked, lambda x: str(list(x.shape)), dict(inputs))
        before = _generators(parallel)
        facts = {"training mode": self._module.training, "gradient mode": torch.is_grad_enabled()}
        by_rank = self._inputs.compare(parallel, described, lambda: (before, facts))
        yield
        for states, old, new in zip(
            zip(*by_rank, strict=True), before, _generators(parallel), strict=True
        ):
            if old != new and len(set(states)) > 1:
                raise ValueError(
                    f"{type(self._module).__name__} drew random numbers, but the {RANDOM_STATE} "
                    f"differed between the ranks {list(parallel.groups.replica_host.ranks)}."
                )


def _generators(parallel: ParallelContext) -> list[str]:
    state = backends.device_rng_state(parallel.device)
    return [
        generator_fingerprint(),
        "" if state is None else f"{zlib.crc32(state.numpy().data):08x}",
    ]


def _with_full_gradient(x: Any, parallel: ParallelContext) -> Any:
    """Average an input's gradient over the ranks, each of which would have only its own term."""
    if isinstance(x, Tracked) or not (isinstance(x, Tensor) and x.requires_grad):
        return x
    group = parallel.groups.cp
    return linear_map(x, identity, lambda grad: all_reduce(grad / group.size, group))


def replicate(value: Any) -> Any:
    """Return `value` with each sharded tensor in it all-gathered into a plain one.

    All CP ranks must call it. Gradients flow back through the result, but an in-place edit of it
    does not reach the sharded tensor.

    Args:
        value: A tensor, or tuples, lists and dicts of tensors. Anything else is left as it is.
    """
    return _replicated(value, keep=lambda _: False)


def _replicated_result(result: Any) -> Any:
    """Gather a pass's result, except for what is large and seldom read.

    That is the logits beside a loss, and a dict inside the result, which is a VAE's cache of
    frames.
    """
    logits = getattr(result, "logits", None) if getattr(result, "loss", None) is not None else None
    return _replicated(result, keep=lambda x: x is logits or (type(x) is dict and x is not result))


def _replicated(value: Any, keep: Callable[[Any], bool]) -> Any:
    leaves, structure = pytree.tree_flatten(value, is_leaf=keep)
    tracked = {id(x): x for x in leaves if isinstance(x, Tracked) and not keep(x)}
    if not tracked:
        return value
    plain = {key: _plain(x) for key, x in tracked.items()}
    return pytree.tree_unflatten([plain.get(id(x), x) for x in leaves], structure)


def _plain(x: Tracked) -> Tensor:
    with x.dispatcher.ledger.calling("replicate"):
        require_current(x)
        return gathered(x) if isinstance(x, Sharded) else x.local
