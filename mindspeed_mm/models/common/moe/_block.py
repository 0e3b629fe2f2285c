"""The block that joins a router with its experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import unsafe_view
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.experts.dispatch import mix
from mindspeed_mm.parallel.experts.placement import Placement
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.settings import check_counts

from ._balancing import statistics_of
from ._experts import GroupedExperts
from ._router import Router


class MixtureOfExperts(ParallelLayer):
    """A feed-forward layer in which each token passes `top_k` of `num_experts` experts.

    The experts are sharded over the EP ranks, whose number need not divide theirs. A token is sent
    to each of those ranks at most once, and none is dropped. The shared expert is sharded over the
    TP ranks, and runs while the tokens are in flight.

    The state dict has these keys:

    - `router.weight`, and optionally `router.balancing_bias`, as in `Router`.
    - `experts.gate_up_proj` and `experts.down_proj`, as in `GroupedExperts`.
    - `shared_expert.net.0.proj.weight` and `shared_expert.net.2.weight`, as in `FeedForward`.
    - `shared_expert_gate.weight`: `[1, dim]`, replicated.

    Args:
        dim: the width of the tokens.
        inner_dim: the width inside each expert.
        num_experts: the number of experts, `E`.
        top_k: how many of them each token picks.
        activation_fn: "swiglu", "geglu", "geglu-tanh" or "reglu".
        shared_inner_dim: the width inside a further expert, which every token passes. None means
            that there is none.
        shared_gate: whether that expert's result is multiplied by a learned sigmoid of the token.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
        **routing: further keywords of `Router`, such as `score_function`.
    """

    def __init__(
        self,
        dim: int,
        inner_dim: int,
        num_experts: int,
        top_k: int,
        *,
        activation_fn: str = "swiglu",
        shared_inner_dim: int | None = None,
        shared_gate: bool = False,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
        **routing: Any,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if shared_gate and shared_inner_dim is None:
            raise ValueError("shared_gate=True needs a shared expert. Pass shared_inner_dim too.")
        self.dim = dim
        self.router = Router(dim, num_experts, top_k, parallel=self.parallel, **routing)
        self.experts = GroupedExperts(
            dim, inner_dim, num_experts, activation_fn=activation_fn, parallel=self.parallel
        )
        history = self.parallel.history
        history.mixtures += 1
        self._placement = Placement(
            self.experts.partition, self.parallel.groups.ep, history.mixtures
        )
        self.shared_expert: FeedForward | None = None
        if shared_inner_dim is not None:
            check_counts(shared_inner_dim=shared_inner_dim)
            self.shared_expert = FeedForward(
                dim,
                activation_fn=activation_fn,
                inner_dim=shared_inner_dim,
                bias=False,
                **self.layer_options,
            )
        dtype = self.parallel.params_dtype
        self.shared_expert_gate = nn.Linear(dim, 1, False, dtype=dtype) if shared_gate else None

    @raises_on_all_ranks(block_checks)
    def forward(
        self,
        hidden_states: Tensor,
        *,
        padding: Tensor | None = None,
        return_statistics: bool = False,
        partition: Partition | None = None,
    ) -> Any:
        """Transform this rank's tokens. All ranks of the replica and of the EP group must call it.

        Args:
            hidden_states: `[s/(cp tp), ..., dim]`, this rank's tokens.
            padding: `[s/(cp tp), ...]`, True for tokens that count neither in the statistics nor
                towards the balancing bias. Their results are computed all the same.
            return_statistics: whether to return what `load_balancing_loss` needs too.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first compare their calls, which `torch.compile` cannot trace.

        Returns:
            A tensor that is shaped and sharded like the input. With `return_statistics`, the pair
            of that and `[3, E]`. Its rows are, for this rank's tokens, each expert's picks, the sum
            of its probabilities, and the number of tokens. Those of several layers can be added.
        """
        x = hidden_states
        self._check(x, padding)
        (partition,) = partitions_of(self, [Tokens("sequence", x, partition)])
        tokens = x.reshape(-1, self.dim)
        share = self._share(len(tokens))
        if share.axes.size > 1:
            tokens = share.span.of(tokens, 0)
        if padding is not None:
            padding = share.span.of(padding.flatten(), 0)

        routing = self.router(tokens, padding)
        (tokens,) = backends.autocast_inputs(tokens)  # before they are sent
        mixed, shared = mix(
            tokens,
            routing.choices,
            routing.weights,
            self.experts,
            self._placement,
            meanwhile=partial(self._shared, x, partition),
        )
        out = unsafe_view(share.gather(mixed, 0), x.shape)
        if shared is not None:
            out = out + shared
        return (out, statistics_of(self.router, routing, padding)) if return_statistics else out

    def _check(self, x: Tensor, padding: Tensor | None) -> None:
        if x.dim() < 2 or x.shape[-1] != self.dim:
            raise ValueError(
                f"The input has the shape {list(x.shape)}, but this mixture takes tokens of "
                f"[s, ..., {self.dim}]."
            )
        if padding is not None and (padding.dtype != torch.bool or padding.shape != x.shape[:-1]):
            raise ValueError(
                f"padding is {list(padding.shape)} in {padding.dtype}, but this rank's tokens need "
                f"{list(x.shape[:-1])} in torch.bool, with True on padding. Shard it like the "
                "tokens, with parallel.split_sequence."
            )

    def _share(self, count: int) -> TokenLayout:
        """TP ranks that hold the same tokens route a slice each, so that none is sent twice."""
        copies = ALONE if self.sequence_parallel else self.parallel.groups.tp
        return TokenAxes(ALONE, copies).balanced(count)

    def _shared(self, x: Tensor, partition: Partition) -> Tensor | None:
        if self.shared_expert is None:
            return None
        out = self.shared_expert(x, partition=partition)
        gate = self.shared_expert_gate
        return out if gate is None else out * gate(x).sigmoid()
