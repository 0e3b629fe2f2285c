"""Check a training step of a mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.devices import type_of
from mindspeed_mm.backends.registry import BACKENDS
from mindspeed_mm.models.common.moe import MixtureOfExperts
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.testing.comparing.seeded import seeded_normal

from . import formulas
from .check import Findings, NotApplicable
from .formulas import Weights
from .job import Job
from .networks import SingleLayer
from .training import compare_and_clip, step

_WIDTH, _INNER, _TOP_K = SingleLayer.WIDTH, 48, 2  # widths that every fused kernel takes
_LEAST_EXPERTS, _LEAST_TOKENS, _TOKENS_A_RANK = 7, 133, 4


@dataclass(frozen=True)
class Mixture(SingleLayer):
    """No token picks its first expert."""

    experts: int

    @classmethod
    def fitting(cls, parallel: ParallelContext, *, even: bool = False) -> "Mixture":
        """Give each rank at least two experts, since one alone takes an ordinary matmul."""
        tokens = max(_LEAST_TOKENS, _TOKENS_A_RANK * parallel.tp_size * parallel.cp_size + 1)
        return cls(heads=0, tokens=tokens, experts=max(_LEAST_EXPERTS, 2 * parallel.ep_size + 1))

    def module(self, parallel: ParallelContext) -> nn.Module:
        sizes = _WIDTH, _INNER, self.experts, _TOP_K
        return MixtureOfExperts(*sizes, float32_logits=True, parallel=parallel)

    def in_plain_operators(self, weights: Weights, x: Tensor) -> Tensor:
        return formulas.mixture(weights, _TOP_K, x)

    def input(self, replica: int) -> Tensor:
        """Of many tokens, keep those whose choice is clearest, which no rounding can change."""
        drawn = seeded_normal(f"tokens {replica}", 4 * self.tokens, _WIDTH)
        logits, choices = (drawn @ self.weights()["router.weight"].T).topk(_TOP_K + 1)
        margins = (logits[:, -2] - logits[:, -1]).masked_fill((choices[:, :-1] == 0).any(1), 0)
        return drawn[margins.topk(self.tokens).indices.sort().values, None]


def experts(job: Job, dtype: torch.dtype) -> Findings:
    backend = BACKENDS[type_of(job.device)]
    kernel = backend.choose_grouped_kernel(job.device, dtype, [_WIDTH, _INNER])
    lacking = kernel if isinstance(kernel, str) else None
    # Hosts may have different cards, and all must skip or none.
    for reason in gather_results(job.context().groups.stage_host, lambda: lacking):
        if reason is not None:
            raise NotApplicable(f"the grouped matmul has no fused kernel, because {reason}")
    return _compare(job.context(), dtype)


def dispatch(job: Job, dtype: torch.dtype) -> Findings:
    """Plain matmuls run in every dtype on every device, and are no fallback."""
    if job.context().ep_size == 1:
        raise NotApplicable("no token is sent to an expert without --ep")
    with backends.plain_operators():
        return _compare(job.context(), dtype)


def _compare(parallel: ParallelContext, dtype: torch.dtype) -> Findings:
    network = Mixture.fitting(parallel)
    module = network.build(parallel, dtype)
    outputs = step(parallel, network, module)
    return compare_and_clip(parallel, module, outputs, network.expected(parallel))
