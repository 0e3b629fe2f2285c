"""Notice a batch norm whose statistics each rank takes over its own samples or tokens."""

from __future__ import annotations

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mindspeed_mm.backends.torch_internals import BatchNorm
from mindspeed_mm.parallel.consistency.spot_checks import SpotCheck
from mindspeed_mm.parallel.exchanges.collectives import all_reduce_max
from mindspeed_mm.parallel.mesh.topology import Groups

_ROUNDING = 1e-4  # ranks with the same input may still choose different kernels for it

_checks: WeakKeyDictionary[nn.Module, SpotCheck | None] = WeakKeyDictionary()  # None once warned


def warn_of_batch_norm(model: nn.Module, groups: Groups, device: torch.device) -> None:
    """A collective, on a model's calls 1, 2, 4, 8, ... and only if it has a batch norm."""
    check = _checks.setdefault(model, SpotCheck())
    if check is None or not check.is_due():
        return
    for name, module in model.named_modules():
        plain = isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
        if plain and _differs_by_rank(module, groups, device):
            _checks[model] = None
            warnings.warn(
                f"The batch norm {name} ({type(module).__name__}) takes its statistics over this "
                "rank's samples or tokens alone, so this run is not that of one device. Keep it in "
                "eval mode with statistics that all ranks have loaded, or use a norm of each "
                "token, such as nn.LayerNorm.",
                stacklevel=5,
            )
            return


def _differs_by_rank(norm: BatchNorm, groups: Groups, device: torch.device) -> bool:
    """Running statistics tell a norm before the split, or one in eval mode, from the others."""
    if norm.running_mean is None or norm.running_var is None:
        return groups.dp.size > 1
    if norm.running_mean.is_meta:
        return False
    mine = torch.stack([norm.running_mean, norm.running_var]).to(device, torch.float32)
    highest, minus_lowest = all_reduce_max(torch.stack([mine, -mine]), groups.stage)
    spread = (highest + minus_lowest).amax(1)
    return bool((spread > _ROUNDING * highest.abs().amax(1)).any())
