"""Turn the sharded results of a model into plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_mm.backends.torch_internals import pytree

from .tensors.operands import gathered, require_current
from .tensors.tracked import Sharded, Tracked


def replicate(value: Any) -> Any:
    """Return `value` with each sharded tensor in it all-gathered into a plain one.

    All CP ranks must call it. Gradients flow back through the result, but an in-place edit of it
    does not reach the sharded tensor.

    Args:
        value: A tensor, or tuples, lists and dicts of tensors. Anything else is left as it is.
    """
    return _replicated(value, keep=lambda _: False)


def replicated_result(result: Any) -> Any:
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
