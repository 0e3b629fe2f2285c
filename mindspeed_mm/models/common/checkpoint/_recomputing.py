"""Recompute the modules that a model has marked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from mindspeed_mm.parallel import Partition, recompute
from mindspeed_mm.parallel.parameters.shard import require_module


def set_grad_checkpoint(
    model: nn.Module, use_fp32_attention: bool = False, gc_step: int = 1
) -> None:
    """Mark all modules of a model for `auto_grad_checkpoint`.

    Args:
        model: its modules get `grad_checkpointing` and `grad_checkpointing_step`.
        use_fp32_attention: must be False. The kernels compute the softmax in float32 anyway.
        gc_step: into how many segments a list of modules is divided.
    """
    require_module(model)
    if use_fp32_attention:
        raise ValueError(
            "use_fp32_attention=True is not implemented. Leave it out: the attention kernels "
            "compute the softmax in float32 anyway."
        )
    if gc_step < 1:
        raise ValueError(f"gc_step={gc_step} must be a number of segments, 1 or more.")
    for module in model.modules():
        vars(module).update(grad_checkpointing=True, grad_checkpointing_step=gc_step)


def auto_grad_checkpoint(
    module: Any, *args: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Call a module, and again in backward, unless its `grad_checkpointing` is False.

    Args:
        module: a module, or a list of modules that are applied in turn to one input.
        *args: its positional arguments.
        use_reentrant: chooses between torch's two implementations. Ours has the results of both.
        **kwargs: its keyword arguments.
    """
    if not getattr(module, "grad_checkpointing", True):
        return module(*args, **kwargs)
    if not isinstance(module, Iterable):
        return recompute(module, *args, keep_attention=False, **kwargs)
    if len(args) != 1 or kwargs:
        raise TypeError(
            f"A list of modules takes one input, but got {len(args)} and the keywords "
            f"{list(kwargs)}. Call auto_grad_checkpoint for each module instead."
        )
    modules, (x,) = list(module), args
    segments = getattr(modules[0], "grad_checkpointing_step", 1) if modules else 1
    for span in Partition.balanced(len(modules), segments).spans:
        x = recompute(_in_turn, modules[span.start : span.stop], x, keep_attention=False)
    return x


def _in_turn(modules: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x
