"""Rules for normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.torch_internals import is_autocast_enabled
from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.exchanges.collectives import all_gather
from mindspeed_mm.stock.tensors.operands import never_empty
from mindspeed_mm.stock.tensors.tracked import Sharded

from ._reductions import locally
from ._table import Operator, none_sharded, require, rule, sharded


@rule("layer_norm rms_norm")
def norm_of_last_dims(
    func: Operator, x: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor:
    x = sharded(x)
    require(x.sharded_dim < x.ndim - len(normalized_shape))
    require(none_sharded(*args, *kwargs.values()))
    return x.result(func(x.local, normalized_shape, *args, **kwargs))


@rule("F.batch_norm")
def batch_norm(func: Operator, x: Tensor, *args: Any, training: bool, **kwargs: Any) -> Tensor:
    require(not training and none_sharded(*args, *kwargs.values()))
    return locally(lambda local: func(local, *args, training=False, **kwargs), sharded(x), [1])


@rule("F.group_norm")
def group_norm(
    func: Operator,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Like torch's, it keeps one tensor of the input's size for backward."""
    x = sharded(x)
    require(none_sharded(weight, bias) and x.sharded_dim != 1 and x.shape[1] % num_groups == 0)
    require(x.length > 0)
    if x.sharded_dim == 0:
        return locally(lambda local: func(local, num_groups, weight, bias, eps), x)
    wide = x.local.to(at_least_float32(x.dtype)).unflatten(1, (num_groups, -1))
    variance, mean = _moments(wide, x)
    per_channel = (num_groups, -1, *[1] * (x.ndim - 2))
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight.reshape(per_channel)
    shift = -mean * scale if bias is None else bias.reshape(per_channel) - mean * scale
    dtype = x.dtype
    if is_autocast_enabled(x.device.type):  # which widens the result on some devices
        dtype = func(x.local.new_zeros(1, x.shape[1], 2), num_groups, weight, bias).dtype
    return x.result(torch.addcmul(shift, wide, scale).flatten(1, 2).to(dtype))


def _moments(groups: Tensor, x: Sharded) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean of `[b, groups, ...]` over all ranks, in one collective."""
    dims = list(range(2, groups.ndim))
    own = torch.var_mean(never_empty(groups, x.sharded_dim + 1), dims, correction=0, keepdim=True)
    by_rank = all_gather(torch.stack(own)[None], 0, x.group, Partition((1,) * x.group.size))
    shares = [size / x.length for size in x.ownership.partition.sizes]
    (weights,) = to_device([torch.tensor(shares, dtype=groups.dtype, device="cpu")], groups.device)
    variances, means = by_rank.movedim(0, -1).unbind()
    mean = (means * weights).sum(-1)
    return ((variances + (means - mean[..., None]).square()) * weights).sum(-1), mean
