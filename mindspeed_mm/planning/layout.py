"""One way to run a model on a cluster. Internal."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mindspeed_mm.models import PretrainedModel
from mindspeed_mm.models.common.tiles import check_tile_tokens
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.parallel.settings import check_counts

Recompute = Literal["none", "keep-attention", "full"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """TP x CP x DP with sequence parallelism, and the options that trade time for memory.

    Attributes:
        ep: over how many consecutive ranks the experts are sharded. It adds no ranks.
        ring: how many of the CP ranks' Ulysses groups form a ring: 1 is Ulysses, `cp` a pure ring.
        fsdp: whether weights, gradients and optimizer state are sharded over DP x CP. Under EP,
            those of experts are sharded over the ranks that hold the same ones.
        recompute: whether blocks run again in backward, with or without their attention.
        tile_tokens: as for `set_tile_tokens`.
        recompute_head_groups: as in `Schedule`.
        keep_gathered_input: as in `Schedule`.
        accumulate: how many micro-batches a replica runs in a step.
    """

    tp: int = 1
    cp: int = 1
    dp: int = 1
    ep: int = 1
    ring: int = 1
    fsdp: bool = False
    recompute: Recompute = "none"
    tile_tokens: int | None = None
    recompute_head_groups: bool = False
    keep_gathered_input: bool = True
    accumulate: int = 1

    def __post_init__(self) -> None:
        check_counts(tp=self.tp, cp=self.cp, dp=self.dp, ring=self.ring, accumulate=self.accumulate)
        check_counts(ep=self.ep)
        check_tile_tokens(self.tile_tokens)
        if self.cp % self.ring:
            raise ValueError(f"ring={self.ring} must divide cp={self.cp}.")
        if self.ranks % self.ep:
            raise ValueError(
                f"ep={self.ep} must divide the {self.ranks} rank(s) of tp={self.tp} x "
                f"cp={self.cp} x dp={self.dp}, since it adds none. Lower it, or raise dp."
            )
        if self.recompute not in get_args(Recompute):
            raise ValueError(f"recompute={self.recompute!r} must be one of {get_args(Recompute)}.")

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def ulysses(self) -> int:
        return self.cp // self.ring

    @property
    def algorithm(self) -> str:
        if self.ring == 1:
            return "ulysses_cp_algo"
        return "megatron_cp_algo" if self.ulysses == 1 else "hybrid_cp_algo"

    @property
    def schedule(self) -> Schedule:
        return Schedule(
            recompute_head_groups=self.recompute_head_groups,
            keep_gathered_input=self.keep_gathered_input,
        )

    def settings(self) -> dict[str, Any]:
        """Return the keywords of `initialize_model_parallel`."""
        return {
            "tensor_model_parallel_size": self.tp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "context_parallel_algo": self.algorithm,
            "ulysses_degree_in_cp": self.ulysses,
            "schedule": self.schedule,
        }

    def apply_to(self, model: PretrainedModel) -> None:
        """Set the model's recomputation and tiles. FSDP and accumulation are the script's job."""
        if self.recompute == "none":
            model.gradient_checkpointing_disable()
        else:
            model.gradient_checkpointing_enable(keep_attention=self.recompute == "keep-attention")
        model.set_tile_tokens(self.tile_tokens)

    def flags(self) -> list[str]:
        """Return the flags of `add_layout_arguments` and `add_training_arguments`."""
        needed = {
            f"--tp {self.tp} --cp {self.cp} --dp {self.dp}": True,
            f"--ep {self.ep}": self.ep > 1,
            f"--context-parallel-algo {self.algorithm}": self.ring > 1,
            f"--ulysses-degree-in-cp {self.ulysses}": 1 < self.ring < self.cp,
            "--fsdp" if self.fsdp else "--no-fsdp": True,
            f"--recompute {self.recompute}": True,
            f"--tile-tokens {self.tile_tokens}": self.tile_tokens is not None,
            "--recompute-head-groups": self.recompute_head_groups,
            "--regather-input": not self.keep_gathered_input,
            f"--accumulate {self.accumulate}": self.accumulate > 1,
        }
        return " ".join(flag for flag, is_needed in needed.items() if is_needed).split()


def ranks_along(layout: Layout, axis: str) -> range:
    """Return rank 0's group along "tp", "ulysses", "ring", "cp", "dp_cp", "ep" or "expert_dp"."""
    if axis == "expert_dp":
        return range(0, layout.ranks, layout.ep)
    stride = {"tp": 1, "ep": 1, "ring": layout.tp * layout.ulysses}.get(axis, layout.tp)
    size = layout.dp * layout.cp if axis == "dp_cp" else getattr(layout, axis)
    return range(0, stride * size, stride)


def tied_ranks(layout: Layout) -> int:
    """Return the ranks of the fewest replicas that hold whole EP groups."""
    return math.lcm(layout.tp * layout.cp, layout.ep)


def count_communicators(layout: Layout) -> int:
    """Return how many communicators a rank uses in a step. Groups of equal ranks share one."""
    groups = {ranks_along(layout, axis) for axis in ("tp", "ulysses", "ring", "cp", "ep")}
    groups.add(range(layout.ranks))
    # FSDP communicates at the same time as the layers, so it shares with none of them.
    weights = ranks_along(layout, "dp_cp")
    separate = {weights} if layout.fsdp or weights not in groups else set()
    if layout.ep > 1:
        separate.add(ranks_along(layout, "expert_dp"))
    return sum(len(ranks) > 1 for ranks in [*groups, *separate])
