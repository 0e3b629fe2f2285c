"""Megatron's way to make the process groups."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.parallel import ParallelContext, initialize_from_arguments

from ._arguments import bind_arguments, stored_arguments
from .flags import LACKING, Lacking, refuse_lacking

_LACKING_KEYWORDS = {
    "expert_tensor_parallel_size": LACKING["expert_tensor_parallel_size"],
    "virtual_pipeline_model_parallel_size": LACKING["virtual_pipeline_model_parallel_size"],
    "order": Lacking("tp-cp-ep-dp-pp", LACKING["use_tp_pp_dp_mapping"].remedy),
    "hierarchical_context_parallel_sizes": Lacking(None, "Use hybrid_cp_algo."),
    "pipeline_model_parallel_split_rank": Lacking(None),
    "pipeline_model_parallel_comm_backend": Lacking(None),
    "encoder_tensor_model_parallel_size": Lacking(0),
    "encoder_pipeline_model_parallel_size": Lacking(0),
    "num_distributed_optimizer_instances": Lacking(1),
    "nccl_communicator_config_path": Lacking(None),
    "use_sharp": Lacking(False),
    "get_embedding_ranks": Lacking(None),
    "get_position_embedding_ranks": Lacking(None),
    "create_gloo_process_groups": Lacking(True, "The layers need them. Leave it out."),
}


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    distributed_timeout_minutes: float | None = None,
    **options: Any,
) -> ParallelContext:
    """Make a context from the global arguments, make it current, and return it.

    All ranks must call it, after `set_args`. As in Megatron, the second argument is the number of
    pipeline stages. A size that `args` has too must agree, unless it is still 1 there.

    Args:
        tensor_model_parallel_size: over how many ranks each weight is sharded.
        pipeline_model_parallel_size: for how many pipeline stages to make groups.
        virtual_pipeline_model_parallel_size: must be None.
        context_parallel_size: over how many ranks each sequence is sharded.
        expert_model_parallel_size: over how many consecutive ranks the experts are sharded.
        distributed_timeout_minutes: how long a rank waits for the others. None reads `args`.
        **options: Megatron's other keywords, which must have their defaults.
    """
    if unknown := sorted(options.keys() - _LACKING_KEYWORDS.keys()):
        raise TypeError(
            f"Megatron's initialize_model_parallel does not take {unknown}. Set them on args, or "
            "call mindspeed_mm.parallel.initialize_model_parallel."
        )
    options["virtual_pipeline_model_parallel_size"] = virtual_pipeline_model_parallel_size
    refuse_lacking(options, _LACKING_KEYWORDS)
    args = stored_arguments()
    refuse_lacking(vars(args))
    sizes = {
        "tensor_model_parallel_size": tensor_model_parallel_size,
        "pipeline_model_parallel_size": pipeline_model_parallel_size,
        "context_parallel_size": context_parallel_size,
        "expert_model_parallel_size": expert_model_parallel_size,
    }
    for name, size in sizes.items():
        if getattr(args, name) not in (1, size):
            raise ValueError(
                f"initialize_model_parallel got {name}={size}, but args.{name} is "
                f"{getattr(args, name)}. Pass the same size."
            )
    _refuse_causal_ring(args, context_parallel_size)
    minutes = distributed_timeout_minutes
    timeout = {} if minutes is None else {"timeout": 60 * minutes}
    context = initialize_from_arguments(args, **sizes, **timeout)
    vars(args).update(sizes)
    bind_arguments(context)
    return context


def _refuse_causal_ring(args: Any, cp: int) -> None:
    """Only MindSpeed's ring reads this argument. Its default would make our results differ."""
    algo = args.context_parallel_algo
    if cp > 1 and algo != "ulysses_cp_algo" and args.attention_mask_type == "causal":
        raise ValueError(
            f"With {algo!r}, attention_mask_type='causal' makes all of MindSpeed's attention "
            "causal. Here each layer decides. Set args.attention_mask_type = 'general', and build "
            "the causal layers with causal=True."
        )
