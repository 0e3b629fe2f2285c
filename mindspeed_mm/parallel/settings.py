"""The settings that describe a parallel layout. Internal."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta

import torch

ALGORITHMS = ("ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo")
DEFAULT_TIMEOUT = timedelta(minutes=10)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How layers trade time for memory. No choice changes a result beyond rounding.

    Pass it to `initialize_model_parallel`, with the same values on all ranks.

    Args:
        overlap: Whether layers overlap their collectives with computation. None does so for large
            tensors only. Compiled code leaves it to the compiler.
        head_groups: Into how many groups attention divides its heads at most, when it overlaps or
            recomputes them. None chooses 8 to recompute, and otherwise 2, or 3 on a CPU.
        recompute_head_groups: Whether attention keeps only its input and its result. It then
            computes one group of heads at a time, in forward and again in backward.
        keep_gathered_input: Whether layers keep the all-gathered tokens for backward, under
            sequence parallelism. False saves that memory, and repeats the all-gather in backward.
    """

    overlap: bool | None = None
    head_groups: int | None = None
    recompute_head_groups: bool = False
    keep_gathered_input: bool = True

    def __post_init__(self) -> None:
        count = self.head_groups
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"head_groups={count!r} must be a whole number of 1 or more, or None.")
        if not isinstance(self.overlap, bool | None):
            raise ValueError(f"overlap={self.overlap!r} must be True, False or None.")
        for name in ("recompute_head_groups", "keep_gathered_input"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name}={value!r} must be True or False.")


@dataclass(frozen=True)
class Settings:
    """What all ranks of a job must agree on. `initialize_model_parallel` explains each field."""

    tensor_model_parallel_size: int = 1
    context_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    sequence_parallel: bool = True
    context_parallel_algo: str = "ulysses_cp_algo"
    ulysses_degree_in_cp: int | None = None
    params_dtype: torch.dtype = torch.float32
    init_method_std: float = 0.02
    expert_model_parallel_size: int = field(default=1, kw_only=True)
    require_reduced_gradients: bool = field(default=True, kw_only=True)
    always_compare_inputs: bool = field(default=False, kw_only=True)
    schedule: Schedule = field(default_factory=Schedule)

    def check(self, world_size: int) -> None:
        sizes = {name: size for name, size in vars(self).items() if name.endswith("parallel_size")}
        check_counts(**sizes)
        del sizes["expert_model_parallel_size"]  # it adds no ranks
        if world_size % self.ranks_per_replica:
            product = " x ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(
                f"The world has {world_size} rank(s), but one replica needs {product} = "
                f"{self.ranks_per_replica}. Launch a multiple of {self.ranks_per_replica} ranks "
                f"(torchrun --nproc-per-node {self.ranks_per_replica}), or lower one of the sizes."
            )
        if self.params_dtype not in _DTYPES:
            raise ValueError(f"params_dtype={self.params_dtype!r} must be one of {_DTYPES}.")
        self._check_algorithm()
        self._check_experts(world_size // self.pipeline_model_parallel_size)

    def _check_experts(self, ranks: int) -> None:
        if ranks % self.expert_model_parallel_size:
            divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
            raise ValueError(
                f"expert_model_parallel_size={self.expert_model_parallel_size} must divide the "
                f"{ranks} rank(s) of TP x CP x DP, which the experts share with the other layers. "
                f"Choose one of {divisors}, or launch more ranks."
            )

    def _check_algorithm(self) -> None:
        algo, degree = self.context_parallel_algo, self.ulysses_degree_in_cp
        cp = self.context_parallel_size
        if algo not in ALGORITHMS:
            raise ValueError(f"context_parallel_algo={algo!r} must be one of {ALGORITHMS}.")
        if algo != "hybrid_cp_algo" and degree not in (None, self.ulysses_size):
            raise ValueError(
                f"ulysses_degree_in_cp={degree} has no meaning with {algo!r}. "
                "Leave it out, or choose 'hybrid_cp_algo'."
            )
        divisors = [n for n in range(1, cp + 1) if cp % n == 0]
        if algo == "hybrid_cp_algo" and degree not in divisors:
            raise ValueError(
                f"'hybrid_cp_algo' needs a ulysses_degree_in_cp that divides "
                f"context_parallel_size={cp}, got {degree!r}. Choose one of {divisors}."
            )

    @property
    def ranks_per_replica(self) -> int:
        per_stage = self.tensor_model_parallel_size * self.context_parallel_size
        return per_stage * self.pipeline_model_parallel_size

    @property
    def ulysses_size(self) -> int:
        if self.context_parallel_algo == "hybrid_cp_algo":
            return self.ulysses_degree_in_cp or 1
        return self.context_parallel_size if self.context_parallel_algo == "ulysses_cp_algo" else 1


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name}={count!r} must be a whole number of 1 or more.")


def as_timeout(timeout: float | timedelta) -> timedelta:
    duration = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if duration <= timedelta(0):
        raise ValueError(f"timeout={timeout!r} must be a positive number of seconds.")
    return duration
