"""The default random generator of each device. Internal."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .devices import Device, detect_device_type, type_of


def _generator(device: Device) -> torch.Generator:
    kind = type_of(device)
    if kind == "cpu":
        return torch.default_generator
    module = torch.get_device_module(kind)
    current = module.current_device()  # also initialises the generators
    index = torch.device(device).index
    return module.default_generators[current if index is None else index]


def _accelerator_generator(device: Device | None) -> torch.Generator | None:
    device = device or detect_device_type()
    return None if type_of(device) == "cpu" else _generator(device)


def device_rng_state(device: Device | None = None) -> Tensor | None:
    """Return the state of the accelerator's default generator, or None on the CPU.

    Args:
        device: The accelerator. None means the current device of the detected type.
    """
    generator = _accelerator_generator(device)
    return None if generator is None else generator.get_state()


def set_device_rng_state(state: Tensor | None, device: Device | None = None) -> None:
    """Restore the state of the accelerator's default generator. On the CPU, it does nothing.

    Args:
        state: What `device_rng_state` returned. None changes nothing.
        device: The accelerator. None means the current device of the detected type.
    """
    if state is not None and (generator := _accelerator_generator(device)) is not None:
        generator.set_state(state.cpu())


def seed_device(seed: int, device: Device | None = None) -> None:
    """Seed the accelerator's default generator. The CPU's generator is never changed.

    Args:
        seed: As for `torch.manual_seed`.
        device: The accelerator. None means the current device of the detected type.
    """
    if (generator := _accelerator_generator(device)) is not None:
        generator.manual_seed(seed)


@contextmanager
def forked_generator(device: Device, seed: int) -> Iterator[None]:
    """Seed the default generator of any device for a while, then put its state back."""
    generator = _generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
