"""Command-line flags for a layout. They have Megatron's names and defaults."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from ._initialize import initialize_model_parallel
from .context import ParallelContext
from .settings import ALGORITHMS, Schedule


def add_parallel_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add the flags that `initialize_from_arguments` reads to `parser`, and return it.

    The flags have Megatron's names and defaults. So sequence parallelism is off unless
    `--sequence-parallel` is given, although `initialize_model_parallel` has it on by default.
    """
    group = parser.add_argument_group("parallel layout")
    add = group.add_argument
    size: dict[str, Any] = {"type": int, "default": 1, "metavar": "N"}
    add("--tensor-model-parallel-size", "--tp", **size, help="ranks that shard each weight")
    add("--context-parallel-size", "--cp", **size, help="ranks that shard each sequence")
    add("--pipeline-model-parallel-size", **size, help="stages to make groups for")
    add("--expert-model-parallel-size", "--ep", **size, help="ranks that shard the experts")
    add("--sequence-parallel", action="store_true", help="shard the tokens over TP ranks too")
    add("--context-parallel-algo", choices=ALGORITHMS, default=ALGORITHMS[0])
    add("--ulysses-degree-in-cp", type=int, metavar="N", help="Ulysses ranks of the hybrid")
    add("--init-method-std", type=float, default=0.02, help="standard deviation of new weights")
    add("--device", help="npu, cuda or cpu (default: detected)")
    add("--distributed-backend", choices=("hccl", "nccl", "gloo"), help="default: the device's")
    add("--distributed-timeout-minutes", type=float, default=10, metavar="MINUTES")
    add("--no-overlap", action="store_true", help="never overlap collectives with computation")
    add("--recompute-head-groups", action="store_true", help="attend a few heads at a time")
    add("--regather-input", action="store_true", help="gather tokens again in backward")
    add("--always-compare-inputs", action="store_true", help="check replicated inputs each call")
    precision = group.add_mutually_exclusive_group()
    precision.add_argument("--bf16", action="store_true", help="bfloat16 parameters")
    precision.add_argument("--fp16", action="store_true", help="float16 parameters")
    return parser


def initialize_from_arguments(args: Namespace, **overrides: Any) -> ParallelContext:
    """Call `initialize_model_parallel` with parsed flags, and return the context.

    All ranks must call it.

    Args:
        args: The flags of `add_parallel_arguments`. Missing ones take their defaults. An attribute
            `params_dtype`, as Megatron's scripts set it, takes precedence over `--bf16` and
            `--fp16`.
        **overrides: Arguments of `initialize_model_parallel`, which take precedence over the flags.
    """
    flags = vars(add_parallel_arguments(ArgumentParser()).parse_args([])) | vars(args)
    dtype = torch.bfloat16 if flags["bf16"] else torch.float16 if flags["fp16"] else torch.float32
    same_name = (
        "tensor_model_parallel_size",
        "context_parallel_size",
        "pipeline_model_parallel_size",
        "expert_model_parallel_size",
        "sequence_parallel",
        "context_parallel_algo",
        "ulysses_degree_in_cp",
        "init_method_std",
        "always_compare_inputs",
        "device",
    )
    settings: dict[str, Any] = {name: flags[name] for name in same_name} | {
        "params_dtype": flags.get("params_dtype") or dtype,
        "schedule": Schedule(
            overlap=False if flags["no_overlap"] else None,
            recompute_head_groups=flags["recompute_head_groups"],
            keep_gathered_input=not flags["regather_input"],
        ),
        "backend": flags["distributed_backend"],
        "timeout": 60 * flags["distributed_timeout_minutes"],
    }
    return initialize_model_parallel(**settings | overrides)
