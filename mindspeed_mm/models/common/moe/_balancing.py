"""What spreads the tokens evenly over the experts: either a loss or a bias."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.exchanges.collectives import all_reduce

from ._router import Router, Routing, count_picks, normalized


def statistics_of(router: Router, routing: Routing, padding: Tensor | None) -> Tensor:
    """Return `[3, E]`: each expert's picks, its summed probability, and the number of tokens."""
    scores = routing.scores
    if router.score_function == "sigmoid":
        scores = normalized(scores)
    if padding is not None:
        scores = scores.masked_fill(padding[:, None], 0)
    picks = count_picks(routing.choices, padding, router.num_experts).to(scores.dtype)
    tokens = picks.sum() / router.top_k
    return torch.stack([picks, scores.sum(0), tokens.expand_as(picks)])


def load_balancing_loss(statistics: Tensor, *, parallel: ParallelContext | None = None) -> Tensor:
    """Return the router's loss over the tokens of all ranks and replicas. All ranks must call it.

    It is `E * sum(f * P)`, where `f` is an expert's picks per token and `P` its mean probability.
    So it is `k` if the load is even, and 0 if there is no token. Every rank gets the same value,
    and adds it to its own loss. Under gradient accumulation it is that of one micro-batch.

    Args:
        statistics: `[..., 3, E]`, from `MixtureOfExperts`. The result is `[...]`. The sum of all
            layers' statistics gives the loss of transformers, and their stack one for each layer.
        parallel: the model's context. None takes the current one.
    """
    if not isinstance(statistics, Tensor) or statistics.shape[-2:-1] != (3,):
        found = list(statistics.shape) if isinstance(statistics, Tensor) else type(statistics)
        raise ValueError(
            f"The statistics must be one tensor of [..., 3, experts], not {found}. Call the "
            "mixtures with return_statistics=True, and pass the sum or the stack of their results."
        )
    parallel = get_parallel_context() if parallel is None else parallel
    parallel.check_usable()
    picks, probabilities, tokens = all_reduce(statistics, parallel.groups.stage).unbind(-2)
    factors = picks.detach() * picks.shape[-1] / tokens.detach().clamp(min=1).square()
    return (factors * probabilities).sum(-1)


@torch.no_grad()
def update_balancing_bias(model: nn.Module, rate: float = 1e-3) -> None:
    """Move each router's bias against its experts' load. All ranks call it, once in each step.

    An expert's bias rises by `rate` if it had fewer picks than the mean, and falls if it had more.
    The picks are those of all ranks in training mode since the last call. It takes one all-reduce,
    and does not wait for the device.

    Args:
        model: any module around routers that were built with `balancing_bias=True`.
        rate: the size of the step.
    """
    parallel = context_of(model)
    routers = (module for module in model.modules() if isinstance(module, Router))
    biases = {router: bias for router in routers if (bias := router.balancing_bias) is not None}
    if not biases:
        raise ValueError(
            f"{type(model).__name__} has no router with a bias to update. Build its mixtures with "
            "balancing_bias=True."
        )
    if not 0 <= rate < math.inf:
        raise ValueError(f"rate={rate} must be a finite number of 0 or more, such as 0.001.")
    own = [
        torch.zeros_like(bias, dtype=torch.int32) if router._load is None else router._load
        for router, bias in biases.items()
    ]
    loads = all_reduce(torch.cat(own), parallel.groups.stage).long().split([*map(len, own)])
    for (router, bias), load in zip(biases.items(), loads, strict=True):
        bias.add_((load.sum() - load * len(load)).to(bias.dtype).sign(), alpha=rate)
        router._load = None
