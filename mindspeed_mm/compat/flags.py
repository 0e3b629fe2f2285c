"""The flags of Megatron that ported code may set. Internal."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any, NamedTuple

from mindspeed_mm.parallel import add_parallel_arguments


class Lacking(NamedTuple):
    """An option that would change the results, and of which we have only the default."""

    default: Any
    remedy: str = "Leave it out."
    also: tuple[Any, ...] = ()  # values that mean the same here


OUR_EXPERTS = "Build the experts with MixtureOfExperts of mindspeed_mm.models.common.moe."
_NO_SCHEDULE = "There is no pipeline schedule. Leave it out."

LACKING = {
    "expert_tensor_parallel_size": Lacking(
        None, f"Each expert is whole on one rank, so pass 1. {OUR_EXPERTS}", also=(1,)
    ),
    "num_experts": Lacking(None, f"No layer becomes a mixture by this argument. {OUR_EXPERTS}"),
    "virtual_pipeline_model_parallel_size": Lacking(None, _NO_SCHEDULE),
    "num_layers_per_virtual_pipeline_stage": Lacking(None, _NO_SCHEDULE),
    "use_tp_pp_dp_mapping": Lacking(
        False, "For another rank order, use ParallelContext.from_mesh."
    ),
    "tp_2d": Lacking(False),
    "FPDT": Lacking(False, "To save memory in attention, pass --recompute-head-groups."),
    "fp8": Lacking(None, "Use --bf16."),
    "sparse_mode": Lacking(0, "Build the attention layer with causal= or sliding_window=."),
    "init_method_xavier_uniform": Lacking(False, "Give each linear layer an init_method."),
    "data_parallel_random_init": Lacking(False, "All replicas start from the same weights."),
    "gradient_accumulation_fusion": Lacking(False, "Gradients are in .grad, never in .main_grad."),
    "distribute_saved_activations": Lacking(False, "--sequence-parallel shards them already."),
}

# Our layers take these from their constructors. They are here for the ported model to read.
_SIZES = """
    num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels seq_length
    micro_batch_size global_batch_size recompute_num_layers
""".split()  # noqa: SIM905


def megatron_parser() -> ArgumentParser:
    parser = add_parallel_arguments(ArgumentParser(allow_abbrev=False))
    add = parser.add_argument_group("for the model to read").add_argument
    for name in _SIZES:
        add(_flag(name), type=int, metavar="N")
    add("--seed", type=int, default=1234)
    add("--recompute-granularity", choices=("full", "selective"))
    add("--recompute-method", choices=("uniform", "block"))
    add("--recompute-skip-core-attention", action="store_true")
    add("--recompute-num-layers-skip-core-attention", type=int, default=0, metavar="N")
    add("--attention-mask-type", choices=("causal", "general"), default="causal")

    add = parser.add_argument_group("not implemented").add_argument
    for name, (default, remedy, _) in LACKING.items():
        if default is False:
            add(_flag(name), action="store_true", help=remedy)
        elif name == "fp8":
            add("--fp8-format", dest=name, help=remedy)
        else:
            add(_flag(name), type=int, default=default, help=remedy)
    return parser


def refuse_lacking(values: Mapping[str, Any], lacking: Mapping[str, Lacking] = LACKING) -> None:
    for name, (default, remedy, also) in lacking.items():
        if (value := values.get(name, default)) != default and value not in also:
            raise ValueError(f"{name}={value!r} is not implemented. {remedy}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
