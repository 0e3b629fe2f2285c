"""Low-rank adapters (LoRA) on the parallel linear layers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common._matmul import LowRank
from mindspeed_mm.models.common.linear import _ParallelLinear
from mindspeed_mm.parallel import local_parameter
from mindspeed_mm.parallel.sharding import declare_shard, shards_of
from mindspeed_mm.parallel.weights import is_fully_sharded, weights_of
from mindspeed_mm.random._weights import init_normal_

__all__ = ["add_lora", "merge_lora"]


class _Adapter(nn.Module):
    """Adds `scale * up @ down` to a weight, and needs no communication of its own.

    The factor that shares the weight's cut axis is cut like it. The other is whole on each rank.
    """

    added_after_build = True  # so `materialize` draws it after the model's own weights

    def __init__(
        self, linear: _ParallelLinear, rank: int, scale: float, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.scale, self.in_features = scale, linear.in_features
        rows, columns = linear.weight.shape
        self.down = nn.Parameter(linear.weight.new_empty(rank, columns, dtype=dtype))
        self.up = nn.Parameter(linear.weight.new_empty(rows, rank, dtype=dtype))
        declare_shard(self, "up" if linear.shard.dim == 0 else "down", linear.shard)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal_(self, "down", 1 / math.sqrt(3 * self.in_features))  # nn.Linear's variance
        nn.init.zeros_(self.up)

    def low_rank(self) -> LowRank:
        down, up = (
            local_parameter(self, name) if name in shards_of(self) else getattr(self, name)
            for name in ("down", "up")
        )
        return LowRank(down, up, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.low_rank()(x)

    def extra_repr(self) -> str:
        return f"rank={self.down.shape[0]}, scale={self.scale}"


def add_lora(
    model: nn.Module,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: str | Iterable[str] = "*",
    dtype: torch.dtype | None = None,
    freeze: bool = True,
) -> list[str]:
    """Give parallel linear layers an adapter that starts at zero, and return their names.

    Call it before `ddp` or `fully_shard`. A fused weight gets one adapter for all its parts.

    Args:
        alpha: the update is scaled by `alpha / rank`; by default, by 1.
        targets: the ends of the layers' names, such as "proj_qkv" or "blocks.*.attn.proj_out".
        dtype: of the adapters; by default that of each layer.
        freeze: whether to stop training all parameters but those of adapters.
    """
    if rank < 1:
        raise ValueError(f"rank={rank} must be 1 or more.")
    _refuse_fsdp(model, "Add the adapters before parallel.fully_shard(model).")
    chosen = _select(model, [targets] if isinstance(targets, str) else list(targets))
    if taken := [name for name, linear in chosen.items() if linear.adapter is not None]:
        raise ValueError(f"{taken[0]!r} has an adapter already. Call merge_lora(model) first.")
    if freeze:
        for weight in weights_of(model):
            if not isinstance(weight.owners[0][0], _Adapter):
                weight.parameter.requires_grad_(False)
    for linear in chosen.values():
        linear.adapter = _Adapter(linear, rank, 1.0 if alpha is None else alpha / rank, dtype)
    return list(chosen)


@torch.no_grad()
def merge_lora(model: nn.Module) -> list[str]:
    """Add each adapter into its layer's weight and remove it. Return those layers' names."""
    _refuse_fsdp(model, "Save a checkpoint, and load it into a model without FSDP to merge.")
    adapted = {
        name: (linear, linear.adapter)
        for name, linear in _linears(model).items()
        if isinstance(linear.adapter, _Adapter)
    }
    tied = {id(weight.parameter) for weight in weights_of(model) if len(weight.owners) > 1}
    if shared := [name for name, (linear, _) in adapted.items() if id(linear.weight) in tied]:
        raise ValueError(
            f"The weight of {shared[0]!r} is tied to another layer, which merging would change "
            "too. Give it a copy of its own first, or leave it out of the targets."
        )
    computed = [n for n, (m, _) in adapted.items() if "weight" not in m._parameters | m._buffers]
    if computed:
        raise ValueError(
            f"The weight of {computed[0]!r} is computed from other parameters, as by weight_norm "
            "or prune, so the merge would be lost. Remove that first."
        )
    for linear, adapter in adapted.values():
        linear.weight.copy_(merged_weight(linear.weight, adapter.up, adapter.down, adapter.scale))
        del linear.adapter  # a registered None would let load_state_dict pass over its keys
        linear.adapter = None
    return list(adapted)


def merged_weight(weight: Tensor, up: Tensor, down: Tensor, scale: float) -> Tensor:
    """Return `weight + scale * up @ down` in at least float32."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight.to(wide), up.to(wide), down.to(wide), alpha=scale)


def _linears(model: nn.Module) -> dict[str, _ParallelLinear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, _ParallelLinear)}


def _select(model: nn.Module, targets: list[str]) -> dict[str, _ParallelLinear]:
    linears, names = _linears(model), set()
    for target in targets or [""]:
        found = {name for name in linears if target and fnmatchcase(f".{name}", f"*.{target}")}
        if not found:
            known = sorted({name.rpartition(".")[2] for name in linears})
            raise ValueError(
                f"No parallel linear layer matches the target {target!r}. "
                f"The names of this model's end in {known}."
            )
        names |= found
    return {name: linear for name, linear in linears.items() if name in names}


def _refuse_fsdp(model: nn.Module, remedy: str) -> None:
    if any(is_fully_sharded(weight.parameter) for weight in weights_of(model)):
        raise ValueError(f"FSDP manages this model's parameters, so they cannot change. {remedy}")
