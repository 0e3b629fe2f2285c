"""Clip gradients by the norm that they would have on one device."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import marks
from .gradients import reduce_gradients, scale_
from .norms import gradient_norm
from .topology import Groups
from .weights import check_layout, local_piece, weights_of


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    groups: Groups,
    device: torch.device,
) -> Tensor:
    if groups.pp.size > 1:
        raise ValueError(
            f"clip_grad_norm_ sees one stage, but pipeline_model_parallel_size={groups.pp.size}. "
            "Combine the stages' norms in your pipeline schedule."
        )
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(
            f"max_norm={max_norm} must not be negative, and norm_type={norm_type} must be positive."
        )
    weights = weights_of(model)
    check_layout(weights, groups)
    lefts = [
        marks.left_after_backward(w.parameter) for w in weights if w.parameter.grad is not None
    ]
    if max(lefts, default=marks.EVERYTHING) != marks.NOTHING:
        reduce_gradients(model, groups, device)

    norm = gradient_norm(weights, norm_type, groups, device)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients have the norm {norm.item()}, so they cannot be clipped. "
            "Skip this step, or pass error_if_nonfinite=False."
        )
    trained = [weight.parameter for weight in weights if weight.parameter.grad is not None]
    # The same small constant as torch's own clipping, so that the two give the same run.
    scale_([local_piece(p.grad) for p in trained], (max_norm / (norm + 1e-6)).clamp(max=1))
    if groups.stage.size > 1:
        for parameter in trained:
            marks.mark_averaged(parameter)
    return norm
