"""Make an overflow in one rank's shard visible to all ranks. Internal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.parameters.pieces import local_piece
from mindspeed_mm.parallel.parameters.weights import Weight

from .norms import PieceNorms, piece_norms, statistics_dtype


def spread_overflow(weights: Sequence[Weight], group: Group, device: torch.device) -> None:
    """If one rank's shard of a gradient is not finite, put a NaN into all ranks' gradients.

    A loss scaler looks only at its own rank, and all must skip the same steps.
    """
    sharded = [weight for weight in weights if weight.shard]
    if not sharded:
        return
    dtype = statistics_dtype(weight.parameter for weight in weights)
    norms = piece_norms([local_piece(w.parameter.grad) for w in sharded], 2.0, dtype, device)
    for index, weight in enumerate(sharded):
        weight.state.overflowed = partial(_has_overflowed, norms, index)
    one_or_nan = all_reduce(norms.values.sum(), group) * 0 + 1
    grads = [local_piece(weight.parameter.grad) for weight in weights]
    scale_([grad[(0,) * grad.dim()] for grad in grads if grad.numel()], one_or_nan)


def _has_overflowed(norms: PieceNorms, piece: int) -> bool:
    places = [place for place, each in enumerate(norms.pieces) if each == piece]
    return not norms.values.cpu()[places].isfinite().all()


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply in place by a scalar tensor, without reading it on the host."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    for (device, _), members in kinds.items():
        torch._foreach_mul_(members, factor.to(device))
