"""Random tensors that depend on their names alone. Internal."""

import zlib

import numpy as np
import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.moe import GroupedExperts

from .locations import plain_name


def seeded_normal(name: str, *shape: int, std: float = 1.0) -> Tensor:
    """Return values that depend on `name` alone, and that bfloat16 holds exactly.

    numpy promises never to change the stream of `RandomState`. torch makes no such promise.
    """
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) * std
    return torch.from_numpy(np.asarray(values)).bfloat16().double()


def seeded_like(name: str, x: Tensor) -> Tensor:
    """Return values of about the size 1, none of them 0 or 1, that all dtypes hold exactly."""
    if x.is_complex():
        parts = (_away_from_zero(f"{name}.{part}", x.shape) for part in ("real", "imag"))
        return torch.complex(*map(_rounded, parts)).to(x.dtype).to(x.device)
    return _rounded(_away_from_zero(name, x.shape)).to(x.dtype).to(x.device)


@torch.no_grad()
def draw_parameters(module: nn.Module, perturb: float = 0.0, salt: str = "") -> None:
    """Fill the parameters of a module on one device so that its activations stay near 1.

    A zero would hide what it multiplies, and a one would hide that it is not applied.

    Args:
        perturb: the size of further noise.
        salt: gives other values for the same names.
    """
    experts = (each for each in module.modules() if isinstance(each, GroupedExperts))
    stacks = {id(parameter) for each in experts for parameter in each.parameters(recurse=False)}
    for name, parameter in module.named_parameters():
        name = salt + plain_name(name)
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{name} is lazy and has no shape yet. Call the module once in build.")
        values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
        if not values.is_floating_point() or not values.numel():
            continue
        noise = _away_from_zero(name, values.shape)
        if id(parameter) in stacks:  # [experts, out, in], which is no convolution's weight
            drawn = noise * values.shape[-1] ** -0.5
        elif parameter.dim() > 1:
            drawn = noise * values[0].numel() ** -0.5
        else:  # a gain, a gate or a temperature is safest near 1
            drawn = noise * 0.1 + ("bias" not in name.rpartition(".")[2])
        if perturb:
            drawn += seeded_normal(f"{name} perturbed", *values.shape, std=perturb)
        values.copy_(_rounded(drawn))


def _away_from_zero(name: str, shape: torch.Size) -> Tensor:
    normal = seeded_normal(name, *shape)
    return 0.8 * normal + torch.full_like(normal, 0.2).copysign(normal)


def _rounded(x: Tensor) -> Tensor:
    x = x.bfloat16().double()
    return x.where(x != 1, 1 + 2**-7)
