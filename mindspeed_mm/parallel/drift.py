"""Notice that the copies of a parameter differ, which no averaged gradient would ever undo."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .collectives import all_reduce_max
from .group import Group
from .topology import Groups
from .weights import Weight, is_fully_sharded, local_piece

_SAMPLES = 16


def warn_of_drift(weights: Sequence[Weight], groups: Groups, device: torch.device) -> None:
    """Compare a few elements of each parameter between the ranks that hold it. A collective.

    That waits for the device, so only a model's 1st, 4th, 16th, ... call does it.
    """
    if not weights or not _is_due(weights[0].parameter):
        return
    digests = {weight: _digest(local_piece(weight.parameter)) for weight in weights}
    over_tp = [0 if weight.shard else digest for weight, digest in digests.items()]
    over_dp_cp = [0 if is_fully_sharded(w.parameter) else digest for w, digest in digests.items()]
    differs = _differs(over_tp, groups.tp, device) | _differs(over_dp_cp, groups.dp_cp, device)
    if names := [w.name for w, flag in zip(weights, differs.tolist(), strict=True) if flag]:
        warnings.warn(
            f"The ranks' copies of {len(names)} parameter(s) differ, such as {names[0]}, so this "
            "run is not that of one device. Call set_random_seed with the same seed on all ranks "
            "before building the model, and clip with parallel.clip_grad_norm_, not torch's.",
            stacklevel=5,
        )


def _is_due(parameter: Any) -> bool:
    calls = parameter._reductions = getattr(parameter, "_reductions", 0) + 1
    return calls == 4 ** (calls.bit_length() // 2)


def _digest(piece: Tensor) -> int:
    sample = piece.flatten()[:: piece.numel() // _SAMPLES + 1]
    return zlib.crc32(repr(sample.tolist()).encode()) >> 1  # so that it fits an int32


def _differs(digests: list[int], group: Group, device: torch.device) -> Tensor:
    mine = torch.tensor(digests, dtype=torch.int32, device=device)
    highest, minus_lowest = all_reduce_max(torch.stack([mine, -mine]), group)
    return highest != -minus_lowest
