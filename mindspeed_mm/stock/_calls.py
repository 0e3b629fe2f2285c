"""What happens around the calls of a parallelized model's modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import in_backward, not_compiled
from mindspeed_mm.parallel import ParallelContext

from . import _transformers
from ._blocks import Block
from ._dispatcher import Dispatcher
from ._inputs import Agreement, with_full_gradients
from ._results import replicated_result
from .tensors.ledger import ShardingError
from .tensors.operands import require_current, shard
from .tensors.tracked import REMEDY, Sharded, Tracked


class Passes:
    """The state of one model's forward passes. A pass is an outermost call of a wrapped module.

    Attributes:
        shards: False during a pass that runs replicated.
        has_sharded: whether any block has had a sharded input so far.
        skipped: the last block whose first input could not be sharded.
    """

    def __init__(self, parallel: ParallelContext) -> None:
        self.dispatcher = Dispatcher(parallel)
        self.is_running, self.shards, self.has_sharded = False, True, False
        self.skipped: Block | None = None


def wrap(module: nn.Module, passes: Passes, block: Block | None) -> None:
    holder, name = _own_forward(module)
    setattr(holder, name, Forward(vars(holder).get(name), module, passes, block))


def is_wrapped(module: nn.Module) -> bool:
    return isinstance(getattr(*_own_forward(module)), Forward)


def _own_forward(module: nn.Module) -> tuple[object, str]:
    """Return where a module's own `forward` is kept, under the hooks of accelerate and diffusers.

    Each hook is a `partial` around it. Removing one would also remove whatever we had put on top.
    """
    places: list[tuple[object, str]] = [(module, "_old_forward")]
    for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
        places += [(hook.fn_ref, "original_forward"), (hook.fn_ref, "forward")]
    for holder, name in places:
        if not isinstance(vars(holder).get(name), partial | None):
            return holder, name
    return module, "forward"


class Forward:
    """Stands in for the `forward` of a block, or of a module around one.

    A hook would not do, since PEFT calls a model's `forward` directly.
    """

    def __init__(
        self, forward: Callable | None, module: nn.Module, passes: Passes, block: Block | None
    ) -> None:
        self._forward, self.__name__ = forward, "forward"
        self._module, self._passes, self._block = module, passes, block
        self._agreement = Agreement(module, passes.dispatcher.parallel)
        self._was_nested, self._sharded_then = False, True  # in the last call with gradients

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """FSDP changes a module's class, and transformers checkpoints only in the newest one's."""
        return self._forward or MethodType(type(self._module).forward, self._module)

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        passes = self._passes
        if torch.is_grad_enabled() and not in_backward():
            self._was_nested, self._sharded_then = passes.is_running, passes.shards
        if passes.is_running:
            return self._call(args, kwargs)
        # Checkpointing calls a block again from backward, perhaps after passes of another kind.
        if in_backward() and self._was_nested:
            passes.shards, passes.dispatcher.records_gradients = self._sharded_then, True
            return self._call(args, kwargs)
        return self._pass(args, kwargs)

    def _pass(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        passes, dispatcher = self._passes, self._passes.dispatcher
        parallel = dispatcher.parallel
        parallel.check_usable()
        parallel.watch(self._module)  # which may be a deep copy
        names = [*self._parameters, *map(str, range(len(args)))]
        inputs = dict(zip(names, args, strict=False)) | kwargs
        passes.shards = not _transformers.has_cache(inputs)
        if not passes.shards:
            dispatcher.ledger.warn_once(
                "cache",
                f"{type(self._module).__name__} was given a KV cache, as in generation. Such calls "
                "run replicated: the results are right, but no faster than on one device.",
            )
        dispatcher.records_gradients = torch.is_grad_enabled()
        with ExitStack() as stack:
            if not in_backward():
                stack.enter_context(self._agreement.around(inputs))
            stack.enter_context(_transformers.symbolic_masks(dispatcher if passes.shards else None))
            arguments = stack.enter_context(with_full_gradients((args, kwargs), parallel.groups.cp))
            passes.is_running = True
            stack.callback(setattr, passes, "is_running", False)
            result = replicated_result(self._call(*arguments))
        if passes.skipped is not None and not passes.has_sharded:
            dispatcher.ledger.warn_once(
                "nothing sharded",
                f"{type(self._module).__name__} ran replicated: the first input of its block "
                f"{passes.skipped.name} is no dense floating-point tensor with a dim of positions. "
                "The results are right, but no faster than on one device. Pass modules that take "
                "such a tensor first as blocks=[...].",
            )
        return result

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
        except RuntimeError as error:
            if not _could_not_trace(error):
                raise
            raise ShardingError(
                f"The block {self._block.name} calls flex_attention, or a function that is "
                "compiled with fullgraph=True, and neither can take a sharded tensor. The error "
                'above names the line. In transformers, use attn_implementation="sdpa". '
                f"Or: {REMEDY}"
            ) from error
        finally:
            ledger.blocks -= 1

    def _first_keyword(self, kwargs: Mapping[str, Any]) -> str | None:
        return next((name for name in [*self._parameters, *kwargs] if name in kwargs), None)

    @cached_property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.__wrapped__).parameters)

    def _sharded(self, x: Any, block: Block) -> Any:
        if isinstance(x, Sharded):
            self._passes.has_sharded = True
            return x
        if not _is_dense_float(x) or (dim := block.dim_of(x)) is None:
            self._passes.skipped = block
            return x
        self._passes.has_sharded = True
        if isinstance(x, Tracked):
            require_current(x)
        return shard(x, dim, self._passes.dispatcher)


def _could_not_trace(error: Exception) -> bool:
    """Compare names, since the compiler takes seconds to import."""
    return type(error).__name__ == "Unsupported" and type(error).__module__.startswith("torch.")


def _is_dense_float(x: Any) -> bool:
    """In inference, `nn.TransformerEncoder` turns a padded batch into a nested tensor."""
    if not isinstance(x, Tensor):
        return False
    return x.is_floating_point() and x.layout == torch.strided and not x.is_nested
