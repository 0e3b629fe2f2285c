"""The experts of one mixture, as two stacks of matrices."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.elementwise import joined_swiglu
from mindspeed_mm.models.common.activations import GATES, get_activation_layer
from mindspeed_mm.models.common.hooks import is_plain
from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import Shard
from mindspeed_mm.parallel.parameters.sharding import declare_shard
from mindspeed_mm.parallel.settings import check_counts
from mindspeed_mm.random.weights import init_normal_


class GroupedExperts(ParallelLayer):
    """Gated feed-forward layers without biases, which run as grouped matmuls. It sends nothing.

    Each EP rank holds consecutive experts, and each of them whole. The state dict has the keys of
    transformers, shown with their full shapes:

    - `gate_up_proj`: `[E, 2 inner_dim, dim]`. Unlike in `FeedForward`, the gate's rows come first.
    - `down_proj`: `[E, dim, inner_dim]`.

    Args:
        dim: the width of the tokens.
        inner_dim: the width inside each expert.
        num_experts: the number of experts, `E`.
        activation_fn: "swiglu", "geglu", "geglu-tanh" or "reglu".
        parallel: the parallel context to bind. None takes the current one.

    Attributes:
        partition: which EP rank holds which experts.
        adapter: what `add_lora` has added, by the names of the stacks.
    """

    def __init__(
        self,
        dim: int,
        inner_dim: int,
        num_experts: int,
        *,
        activation_fn: str = "swiglu",
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        check_counts(dim=dim, inner_dim=inner_dim, num_experts=num_experts)
        if activation_fn not in GATES:
            raise ValueError(
                f"Experts are gated, so activation_fn={activation_fn!r} must be one of {[*GATES]}."
            )
        self.dim, self.inner_dim, self.num_experts = dim, inner_dim, num_experts
        self.activation = get_activation_layer(GATES[activation_fn])()
        self.partition = Partition.balanced(num_experts, self.parallel.ep_size)
        shard = Shard.over_experts(self.partition, self.parallel.groups.ep)
        held, dtype = shard.local_length, self.parallel.params_dtype
        self.gate_up_proj = nn.Parameter(torch.empty(held, 2 * inner_dim, dim, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(held, dim, inner_dim, dtype=dtype))
        for name in ("gate_up_proj", "down_proj"):
            declare_shard(self, name, shard)
        self.adapter: nn.ModuleDict | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights with the context's `init_method_std`."""
        for name in ("gate_up_proj", "down_proj"):
            init_normal_(self, name, self.parallel.settings.init_method_std)

    def forward(
        self,
        rows: Tensor,
        counts: Tensor,
        weights: Tensor | None = None,
        *,
        host_counts: Sequence[int] | None = None,
    ) -> Tensor:
        """Give each row to its expert, and return `[rows, dim]`.

        Args:
            rows: `[rows, dim]`, sorted by this rank's experts.
            counts: `[E/ep]`, the number of rows of each.
            weights: `[rows]`, a factor for each result.
            host_counts: the same as `counts`, if the host knows them already.
        """
        gate_and_up = self._project("gate_up_proj", rows, counts, host_counts)
        if is_plain(self.activation, nn.SiLU):
            inner = joined_swiglu(gate_and_up)
        else:
            gate, up = gate_and_up.chunk(2, 1)
            inner = self.activation(gate) * up
        if weights is not None:  # here, where rows are narrow, and the results need not be kept
            inner = inner * weights.to(inner.dtype)[:, None]
        return self._project("down_proj", inner, counts, host_counts)

    def _project(
        self, name: str, rows: Tensor, counts: Tensor, host_counts: Sequence[int] | None
    ) -> Tensor:
        matrices = local_parameter(self, name).mT
        if len(matrices) == 0:  # FSDP neither casts nor moves an empty parameter
            matrices = matrices.to(rows)
        out = backends.grouped_matmul(rows, matrices, counts, host_counts=host_counts)
        if self.adapter is not None and name in self.adapter:
            out = out + self.adapter[name](rows, counts, host_counts)
        return out

    def extra_repr(self) -> str:
        sizes = f"{self.dim}, inner_dim={self.inner_dim}, num_experts={self.num_experts}"
        return f"{sizes}, ep={self.parallel.ep_size}"
