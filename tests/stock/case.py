"""A tiny stock model with its inputs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Case:
    """Both functions are called after `torch.manual_seed`. The inputs are keyword arguments."""

    build: Callable[[], nn.Module]
    inputs: Callable[[], dict]
