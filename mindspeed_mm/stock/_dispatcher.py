"""Give each operator on a model's sharded tensors to its rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from mindspeed_mm.backends.torch_internals import in_custom_function
from mindspeed_mm.parallel import ParallelContext

from ._fallback import run_replicated
from .rules import QUESTIONS, RULES, NoRule
from .tensors.ledger import Ledger
from .tensors.operands import require_current
from .tensors.tracked import REMEDY, Sharded, tracked_in

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__


class Dispatcher:
    """What the sharded tensors of one model have in common.

    Attributes:
        records_gradients: whether autograd was on when the model was last called.
    """

    def __init__(self, parallel: ParallelContext) -> None:
        self.parallel = parallel
        self.ledger = Ledger(warns=parallel.cp_size > 1)
        self.records_gradients = True

    def dispatch(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict) -> Any:
        if func in QUESTIONS:
            return self._run(func, args, kwargs)
        with self.ledger.calling(func):
            operands = tracked_in(args, kwargs)
            for x in operands:
                require_current(x)
            function = self.records_gradients and in_custom_function() and _recorded_function()
            if function and func is Tensor.view_as and function.__module__.startswith("torch."):
                # FSDP and backward hooks pass their tensors through, and autograd views each.
                twin = operands[0].for_autograd()
                twin.aliases = twin.aliases.relative()
                return twin
            if function and func is Tensor.clone and function.__module__.startswith("torch.nn."):
                # DDP passes copies of a model's results through, the sharded logits among them.
                return self._run(func, args, kwargs).for_autograd()
            if function and any(isinstance(x, Sharded) for x in operands):
                self._refuse_inside(function)
            result = self._run(func, args, kwargs)
            if function and tracked_in([result], None):  # its `local` would miss the new history
                self._refuse_inside(function)
            return result

    def _run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict) -> Any:
        if (rule := RULES.get(func)) is not None and kwargs.get("out") is None:
            named = {_NUMPY_KEYWORDS.get(k, k): v for k, v in kwargs.items() if k != "out"}
            first = () if args or "input" not in named else (named.pop("input"),)
            try:
                with suppress(NoRule):
                    return rule(func, *first, *args, **named)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # not from the signature
                    raise
        return run_replicated(func, args, kwargs)

    def _refuse_inside(self, function: type) -> NoReturn:
        """An `autograd.Function` would see full shapes in forward, but local ones in backward."""
        if function is CheckpointFunction:
            self.ledger.refuse("runs in a reentrant checkpoint. Pass use_reentrant=False.")
        self.ledger.refuse(
            f"runs inside the autograd function {function.__qualname__}, whose backward would get "
            f"only this rank's slice of the gradient. {REMEDY}"
        )


def _recorded_function() -> type | None:
    """Return the outermost running `autograd.Function` whose backward may be needed."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code is _APPLY:
            values = frame.f_locals["args"]
            if any(isinstance(x, Tensor) and x.requires_grad for x in values):
                found = frame.f_locals["cls"]
        frame = frame.f_back
    return found
