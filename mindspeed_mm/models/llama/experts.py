"""What a language model needs to know of the experts in its decoder. Internal."""

from __future__ import annotations

from typing import Any

from torch import nn

from mindspeed_mm.models.common.moe import MixtureOfExperts

from .moe_config import MoeConfig


def has_experts(module: nn.Module) -> bool:
    """The modules tell rather than the config, since a user may have replaced some."""
    return any(isinstance(each, MixtureOfExperts) for each in module.modules())


def router_loss_weight(decoder: Any, asked: bool | None, log_probs: bool) -> float | None:
    """Return the factor of the router's loss, or None if the call does not compute that loss.

    Args:
        asked: the call's `output_router_logits`. None leaves it to a config of ours.
        log_probs: whether the call is for log-probabilities, on which the config has no bearing.
    """
    config = decoder.config
    if asked is None:
        asked = isinstance(config, MoeConfig) and config.output_router_logits and not log_probs
    if not asked:
        return None
    if not has_experts(decoder):
        raise ValueError(
            "output_router_logits asks for the router's loss, but no layer of this "
            f"{type(config).__name__} has experts. Pass output_router_logits=False."
        )
    return config.router_aux_loss_coef
