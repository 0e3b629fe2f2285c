"""The config that Megatron's linear layers are built with."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

from ._arguments import values_of
from .flags import refuse_lacking
from .init_methods import NormalInit


def core_transformer_config_from_args(args: Any) -> SimpleNamespace:
    """Return a new config for the layers of `tensor_parallel`.

    It is a copy of the arguments, so a model may change it for one layer. The linear layers read
    `sequence_parallel`, `params_dtype` and `perform_initialization` when they are built.

    Args:
        args: from `get_args` or `parse_args`.

    Returns:
        A namespace that also has `init_method`, a normal draw with `init_method_std`, and
        `output_layer_init_method`, which divides that by `sqrt(2 num_layers)`.
    """
    values = values_of(args)
    refuse_lacking(values)
    std, layers = values["init_method_std"], values.get("num_layers") or 1
    derived = {
        "init_method": NormalInit(std),
        "output_layer_init_method": NormalInit(std / math.sqrt(2 * layers)),
        "perform_initialization": True,
    }
    return SimpleNamespace(**derived | values)
