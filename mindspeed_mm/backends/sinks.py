"""Attention sinks for kernels that know none, from the log-sum-exp.

A sink is one more key for each head, with a learned score and a value of zero. So a kernel's
backward is right as it is, once it is given the result over the keys and the sink together.

Internal.
"""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add sinks, [h], to a result of [sq, b, h, e] and its log-sum-exp, [sq, b, h]."""
    total = torch.logaddexp(lse, sinks.to(lse.dtype))
    return (out * _share(lse, total)[..., None]).to(out.dtype), total


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of the sinks, given that of `out` and the results of `with_sinks`."""
    through_result = (grad.to(lse.dtype) * out).sum(3)
    return -(_share(sinks, lse) * through_result).sum((0, 1)).to(sinks.dtype)


def _share(score: Tensor, total: Tensor) -> Tensor:
    """It is zero where both are -inf: in a blind row whose sink is switched off."""
    return (score - total).exp().nan_to_num(0)
