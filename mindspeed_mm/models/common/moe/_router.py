"""The router, which picks the experts of each token."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.row_copies import count_keys
from mindspeed_mm.backends.torch_internals import in_backward, not_compiled
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.settings import check_counts
from mindspeed_mm.random.weights import init_normal_

_SCORE_FUNCTIONS = ("softmax", "sigmoid")
_TINY = 1e-20  # sigmoids may all round to zero


class Routing(NamedTuple):
    """What a `Router` has decided for `n` tokens.

    Attributes:
        choices: `[n, k]`, the experts of each token.
        weights: `[n, k]`, the factors of their results, in at least float32.
        scores: `[n, E]`, the softmax or the sigmoid of the logits.
    """

    choices: Tensor
    weights: Tensor
    scores: Tensor


class Router(ParallelLayer):
    """Scores the experts for each token, and picks the best. It sends nothing.

    The defaults give Mixtral's router, which is also Qwen's under `norm_topk_prob`. For that of
    DeepSeek-V3 and GLM, pass `score_function="sigmoid"`, `balancing_bias=True`,
    `float32_logits=True`, the groups and the scaling factor.

    The state dict has `weight`, `[E, dim]`, and optionally the buffer `balancing_bias`, `[E]`. Both
    are replicated. The buffer never takes a narrower dtype than float32.

    Args:
        dim: the width of the tokens.
        num_experts: the number of experts, `E`.
        top_k: how many of them each token picks.
        score_function: "softmax" or "sigmoid". Either is computed in at least float32.
        normalize: whether a token's weights are its experts' scores divided by their sum.
        scaling_factor: multiplies the weights afterwards.
        num_groups: into how many equal groups the experts fall.
        top_groups: how many groups a token may pick from. Groups are ranked by the sum of their two
            best scores. None means all.
        balancing_bias: whether a bias is added to the scores for the choice alone. It is not
            trained, but moved by `update_balancing_bias`.
        float32_logits: whether the logits are computed in at least float32 too, even under
            autocast.
        parallel: the parallel context to bind. None takes the current one.
    """

    balancing_bias: Tensor | None
    wide_buffers: ClassVar = ("balancing_bias",)  # internal, for checkpoints

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int,
        *,
        score_function: str = "softmax",
        normalize: bool = True,
        scaling_factor: float = 1.0,
        num_groups: int = 1,
        top_groups: int | None = None,
        balancing_bias: bool = False,
        float32_logits: bool = False,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.dim, self.num_experts, self.top_k = dim, num_experts, top_k
        self.score_function, self.normalize = score_function, normalize
        self.scaling_factor, self.float32_logits = scaling_factor, float32_logits
        self.num_groups = num_groups
        self.top_groups = num_groups if top_groups is None else top_groups
        self._check_settings()
        dtype = self.parallel.params_dtype
        self.weight = nn.Parameter(torch.empty(num_experts, dim, dtype=dtype))
        bias = torch.empty(num_experts, dtype=at_least_float32(dtype)) if balancing_bias else None
        self.register_buffer("balancing_bias", bias)
        self.adapter: nn.Module | None = None  # adds to the logits; see `lora`
        self._load: Tensor | None = None  # this rank's picks since the bias last moved
        self.reset_parameters()

    def _check_settings(self) -> None:
        check_counts(
            dim=self.dim,
            num_experts=self.num_experts,
            top_k=self.top_k,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
        )
        if self.score_function not in _SCORE_FUNCTIONS:
            raise ValueError(
                f"score_function={self.score_function!r} must be one of {_SCORE_FUNCTIONS}."
            )
        if self.num_experts % self.num_groups or self.top_groups > self.num_groups:
            raise ValueError(
                f"num_groups={self.num_groups} must divide num_experts={self.num_experts}, and "
                f"must not be less than top_groups={self.top_groups}."
            )
        if self.top_k > (allowed := self.num_experts // self.num_groups * self.top_groups):
            raise ValueError(
                f"top_k={self.top_k} is more than the {allowed} experts that a token may pick "
                "from. Lower it, or raise num_experts or top_groups."
            )

    def reset_parameters(self) -> None:
        """Draw the weight with the context's `init_method_std`, and zero the bias."""
        init_normal_(self, "weight", self.parallel.settings.init_method_std)
        if self.balancing_bias is not None:
            self.balancing_bias.zero_()

    def forward(self, tokens: Tensor, padding: Tensor | None = None) -> Routing:
        """Route tokens, `[n, dim]`.

        Args:
            tokens: any of this rank's tokens.
            padding: `[n]`, True for those that do not count towards the balancing bias.
        """
        logits = self._logits(tokens)
        logits = logits.to(at_least_float32(logits.dtype))
        if self.adapter is not None:
            logits = logits + self.adapter(tokens)
        scores = logits.softmax(-1) if self.score_function == "softmax" else logits.sigmoid()
        choices = self.choose(scores.detach())
        weights = scores.gather(1, choices)
        if self.normalize:
            weights = normalized(weights)
        if self.scaling_factor != 1:
            weights = weights * self.scaling_factor
        if self.training and self.balancing_bias is not None:
            self._count(choices, padding)
        return Routing(choices, weights, scores)

    def _logits(self, tokens: Tensor) -> Tensor:
        if not self.float32_logits:
            return F.linear(tokens, self.weight)
        dtype, kind = at_least_float32(self.weight.dtype), tokens.device.type
        with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
            return F.linear(tokens.to(dtype), self.weight.to(dtype))

    def choose(self, scores: Tensor) -> Tensor:
        """Map scores, `[n, E]`, to `k` different experts for each token. You may override it."""
        if self.balancing_bias is not None:
            scores = scores + self.balancing_bias
        if self.top_groups < self.num_groups:
            grouped = scores.unflatten(1, (self.num_groups, -1))
            merit = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
            best = merit.topk(self.top_groups).indices
            penalty = torch.full_like(merit, -math.inf).scatter(1, best, 0)
            scores = (grouped + penalty[:, :, None]).flatten(1)
        return scores.topk(self.top_k).indices

    @not_compiled
    def _count(self, choices: Tensor, padding: Tensor | None) -> None:
        if not in_backward():  # a recomputation repeats picks that were counted
            picks = count_picks(choices, padding, self.num_experts)
            self._load = picks if self._load is None else self._load.to(picks.device) + picks

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Keep the bias wide through `to(dtype)`. In bfloat16, its small steps would round away."""
        before = self.balancing_bias
        super()._apply(fn, *args, **kwargs)
        after = self.balancing_bias
        if (
            before is not None
            and after is not None
            and after.dtype != at_least_float32(after.dtype)
        ):
            self.balancing_bias = before.to(after.device, torch.float32)
        return self

    def extra_repr(self) -> str:
        return f"{self.dim}, top {self.top_k} of {self.num_experts}, {self.score_function}"


def normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)


def count_picks(choices: Tensor, padding: Tensor | None, num_experts: int) -> Tensor:
    """Return `[E]`: how many of the tokens that are no padding have picked each expert."""
    if padding is not None:
        choices = choices.masked_fill(padding[:, None], num_experts)
    return count_keys(choices, num_experts)
