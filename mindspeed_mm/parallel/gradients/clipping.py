"""Clip gradients by the norm that they would have on one device. Internal."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.parameter_state import Left
from mindspeed_mm.parallel.parameters.pieces import local_piece
from mindspeed_mm.parallel.parameters.weights import Weight

from .norms import gradient_norm
from .overflow import scale_
from .reduction import host_maximum, reduce_gradients


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    groups: Groups,
    device: torch.device,
) -> Tensor:
    def arguments() -> dict[str, str]:
        if groups.pp.size > 1:
            raise ValueError(
                "clip_grad_norm_ sees one stage, but pipeline_model_parallel_size="
                f"{groups.pp.size}. Combine the stages' norms in your pipeline schedule."
            )
        limit, order = float(max_norm), float(norm_type)
        if not (limit >= 0 and order > 0):
            raise ValueError(
                f"max_norm={max_norm} must not be negative, and norm_type={order} must be positive."
            )
        facts = {"max_norm": limit, "norm_type": order, "error_if_nonfinite": error_if_nonfinite}
        return {name: str(value) for name, value in facts.items()}

    weights = reduce_gradients(model, groups, device, arguments)
    norm = gradient_norm(weights, float(norm_type), groups, device)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients have the norm {norm.item()}, so they cannot be clipped. "
            f"{_name_the_overflow(weights, groups.stage_host)} "
            "Skip this step, or pass error_if_nonfinite=False."
        )
    trained = [weight for weight in weights if weight.parameter.grad is not None]
    # The same small constant as torch's own clipping, so that the two give the same run.
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    scale_([local_piece(weight.parameter.grad) for weight in trained], factor)
    if groups.stage.size > 1:
        for weight in trained:
            weight.state.record_progress(weight.parameter, Left.NOTHING)
            weight.state.is_clipped = True
    return norm


def _name_the_overflow(weights: Sequence[Weight], hosts: Group) -> str:
    """An overflow in a shard has put a NaN into the first element of every gradient."""
    rows = host_maximum([_not_finite(weight) for weight in weights], hosts)
    was_spread = any(as_shard for as_shard, _, _ in rows)
    for weight, (as_shard, first, rest) in zip(weights, rows, strict=True):
        if as_shard or rest or (first and not was_spread):
            return f"The first parameter whose gradient is not finite is {weight.name}."
    return "Every element is finite, but their norm overflows."


def _not_finite(weight: Weight) -> list[bool]:
    if (grad := weight.parameter.grad) is None:
        return [False] * 3
    bad = ~(grad.to_dense() if grad.is_sparse else local_piece(grad)).isfinite().flatten()
    return [weight.state.overflowed(), bool(bad[:1].any()), bool(bad[1:].any())]
