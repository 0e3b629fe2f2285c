"""The one message at a model's entry, in which the ranks of a replica compare their arguments.

Once they are known to have made the same call, any further check raises on all of them.

Internal.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import Tensor

from mindspeed_mm.backends.derivatives import may_fuse
from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.calls import entering_a_model, inside_a_model, own_code
from mindspeed_mm.parallel.consistency.checksums import checksum
from mindspeed_mm.parallel.replicated import can_talk

from ._base import ModelBase

Method = TypeVar("Method", bound=Callable[..., Any])


def entry_point(method: Method) -> Method:
    """Decorate the `forward` of a `PretrainedModel`, so that a wrong call raises on all ranks.

    Each call then begins with one small message between the hosts of a replica. It compares the
    arguments, and brings along any rank's error in binding them. Without it, a rank that was called
    differently would hang the others, or compute on a mixture of their inputs.
    """
    signature = inspect.signature(method)
    _, *parameters = signature.parameters.values()
    names = [each.name for each in parameters]
    defaults = {each.name: each.default for each in parameters}

    def checked(self: ModelBase, *args: Any, **kwargs: Any) -> Any:
        if not can_talk(self.parallel):
            return method(self, *args, **kwargs)

        def bind() -> None:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}.{method.__name__}(): {error}") from None

        compare_inputs(self, defaults | dict(zip(names, args, strict=False)) | kwargs, bind)
        if not may_fuse() and not inside_a_model(self.parallel):
            whole = functools.partial(_with_whole_gradient, self.parallel)
            args, kwargs = tuple(map(whole, args)), {k: whole(x) for k, x in kwargs.items()}
        with entering_a_model(self.parallel):
            return method(self, *args, **kwargs)

    return cast(Method, own_code(checked, method))


def _with_whole_gradient(parallel: ParallelContext, x: Any) -> Any:
    """Whoever asks for second derivatives is about to compute with the gradient of an input."""
    return parallel.replicated_input(x) if isinstance(x, Tensor) and x.requires_grad else x


def compare_inputs(
    model: ModelBase,
    inputs: Mapping[str, Any],
    check: Callable[[], object] = lambda: None,
    *,
    only_when_due: bool = False,
) -> None:
    """Raise on all ranks of the replica if they differ in `inputs`, or `check` raises on one."""
    parallel = model.parallel
    parallel.check_usable()
    if not can_talk(parallel) or inside_a_model(parallel):
        return
    if all(map(has_values, inputs.values())):
        inputs = {name: _comparable(x) for name, x in inputs.items()}
        model._replicated_inputs.compare(
            parallel, inputs, lambda: (check(), {}), only_when_due=only_when_due
        )


def _comparable(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_cpu and not x.is_floating_point():
        # Integers on the host cost no wait for the device, so every call compares their values.
        return str(checksum(x, read=True))
    return int(x) if isinstance(x, float) and x.is_integer() else x
