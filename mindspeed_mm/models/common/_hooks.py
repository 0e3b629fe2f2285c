"""Whether anybody could tell that a module's `forward` was passed by.

torch has no public way to ask for a module's hooks.
"""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def is_untouched(module: nn.Module) -> bool:
    """Say whether the module has no hook, and the `forward` of its class."""
    return "forward" not in module.__dict__ and not any(
        getattr(module, f"_{kind}") or getattr(torch_module, f"_global_{kind}") for kind in _HOOKS
    )


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Say whether the module is exactly of one of the classes, with nothing attached."""
    return type(module) in classes and is_untouched(module)
