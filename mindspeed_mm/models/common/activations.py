"""Activation functions, looked up by the names that other libraries give them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

__all__ = ["Sigmoid", "get_activation_layer"]


class Sigmoid(nn.SiLU):
    """SiLU, `x * sigmoid(x)`, under its name in MindSpeed-MM. It is not `torch.nn.Sigmoid`."""


class QuickGELU(nn.Module):
    """The sigmoid approximation of GELU."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


_tanh_gelu = partial(nn.GELU, approximate="tanh")

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": _tanh_gelu,
    "gelu-approximate": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "gelu_new": _tanh_gelu,
    "quick_gelu": QuickGELU,
    "geglu-approximate": QuickGELU,  # despite its name, diffusers gives it no gate
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "linear-silu": nn.SiLU,
}
# The gated feed-forward layers, each with the activation of its gate.
GATES = {"geglu": "gelu", "geglu-tanh": "gelu_tanh", "reglu": "relu", "swiglu": "silu"}


def get_activation_layer(act_type: str) -> Callable[[], nn.Module]:
    """Return a factory that builds an activation module when it is called with no arguments.

    These are the names, as in MindSpeed-MM, diffusers and transformers:

    - GELU: "gelu".
    - GELU approximated by tanh: "gelu_tanh", "gelu-approximate", "gelu_pytorch_tanh", "gelu_new".
    - `x * sigmoid(1.702 x)`: "quick_gelu", "geglu-approximate".
    - ReLU: "relu".
    - SiLU: "silu", "swish", "linear-silu".

    Args:
        act_type: one of those names. Any other raises `ValueError`.
    """
    if act_type not in ACTIVATIONS:
        raise ValueError(f"The activation {act_type!r} must be one of {list(ACTIVATIONS)}.")
    return ACTIVATIONS[act_type]
