"""Tell whether a module's `forward` can be bypassed without anybody noticing. Internal."""

from __future__ import annotations

from torch import nn

from mindspeed_mm.backends.torch_internals import has_hooks


def is_untouched(module: nn.Module) -> bool:
    """Say whether the module has no hook, and the `forward` of its class."""
    return "forward" not in module.__dict__ and not has_hooks(module)


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Say whether the module is exactly of one of the classes, with nothing attached."""
    return type(module) in classes and is_untouched(module)
