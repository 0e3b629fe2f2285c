"""Warn of an optimizer that would take a shard for a full matrix."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from mindspeed_mm.backends.generators import forked_generator
from mindspeed_mm.parallel.parameters.weights import Weight

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)


def warn_of_full_matrices(optimizer: Optimizer, shards: Sequence[Weight]) -> None:
    """Warn if the update of an element depends on others, which may be on other ranks."""
    by_parameter = {weight.parameter: weight for weight in shards}
    for group in () if type(optimizer) in _ELEMENTWISE else optimizer.param_groups:
        held = [by_parameter[each] for each in group["params"] if each in by_parameter]
        if not (held and _mixes_elements(optimizer, group, held[0].parameter.device)):
            continue
        warnings.warn(
            f"{type(optimizer).__name__} looks at whole matrices, but gets this rank's shard of "
            f"{len(held)} parameter(s), such as {held[0].name}, so this run is not that of one "
            "device. Give those parameters to an elementwise optimizer such as AdamW, or use "
            "context and data parallelism under parallel.ddp instead. An update of your own can "
            "read parallel.full_parameter and write within parallel.gathered_parameters.",
            stacklevel=7,
        )
        return


def _mixes_elements(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    """Try a second optimizer of the class on a small matrix, with two gradients for one element."""
    try:
        first, second = (_trained(optimizer, group, device, factor) for factor in (1.0, -300.0))
    except Exception:  # it needs more than a matrix and its own options, so there is no telling
        return False
    return not torch.equal(first.flatten()[1:].nan_to_num(), second.flatten()[1:].nan_to_num())


def _trained(like: Optimizer, group: dict[str, Any], device: torch.device, factor: float) -> Tensor:
    start = torch.arange(1.0, 17, device=device, dtype=torch.float32).sin().view(4, 4)
    matrix = nn.Parameter(start.clone())
    options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
    if options.get("lr") is not None:
        options["lr"] = 0.01  # a warm-up starts at zero
    accepted = inspect.signature(type(like)).parameters
    arguments = {k: v for k, v in (like.defaults | options).items() if k in accepted}
    try:
        twin = type(like)([{"params": [matrix], **options}], **arguments)
    except Exception:  # some take a list of parameters only, as others take groups only
        twin = type(like)([matrix], **arguments)
        twin.param_groups[0].update(options)

    def closure() -> Tensor:
        matrix.grad = matrix.detach() + start.T.exp()
        matrix.grad[0, 0] *= factor
        return matrix.grad.square().sum()

    needs_closure = inspect.signature(twin.step).parameters.get("closure")
    with forked_generator("cpu", 0), forked_generator(device, 0):
        for _ in range(3):
            closure()
            if needs_closure is not None and needs_closure.default is needs_closure.empty:
                twin.step(closure)  # type: ignore[arg-type]
            else:
                twin.step()
    return matrix.detach()
