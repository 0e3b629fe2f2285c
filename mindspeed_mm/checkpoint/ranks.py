"""The ranks that take part in a checkpoint. Internal."""

from __future__ import annotations

from mindspeed_mm.backends.torch_internals import active_fake_mode
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.group import Group


def layout_of(context: ParallelContext) -> dict[str, int]:
    return {"tp": context.tp_size, "cp": context.cp_size, "dp": context.dp_size}


def require_one_stage(context: ParallelContext) -> None:
    if context.pp_size > 1:
        raise ValueError(
            f"pipeline_model_parallel_size={context.pp_size}, but checkpoints cover one stage. "
            "Use a size of 1, or save each stage's full_state_dict yourself."
        )


def host_group(parallel: ParallelContext) -> Group:
    """Return the ranks that load and save together. Simulated ones have nothing to say."""
    group = parallel.groups.stage_host
    return Group() if group.backend == "fake" or active_fake_mode() else group
