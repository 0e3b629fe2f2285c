"""Megatron's getters of process groups, which read the current context.

Without a context, they describe one device.
"""

from __future__ import annotations

from torch.distributed import HashStore, ProcessGroup

from mindspeed_mm.parallel import get_parallel_context, open_contexts
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups

from ._initialize import initialize_model_parallel

__all__ = [
    "destroy_model_parallel",
    "get_context_parallel_global_ranks",
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_src_rank",
    "get_data_parallel_world_size",
    "get_expert_model_parallel_group",
    "get_expert_model_parallel_rank",
    "get_expert_model_parallel_world_size",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_world_size",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_src_rank",
    "get_tensor_model_parallel_world_size",
    "get_virtual_pipeline_model_parallel_rank",
    "get_virtual_pipeline_model_parallel_world_size",
    "initialize_model_parallel",
    "is_initialized",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "model_parallel_is_initialized",
]


def get_tensor_model_parallel_group() -> ProcessGroup:
    """Return this rank's TP group."""
    return _process_group(_groups().tp)


def get_tensor_model_parallel_rank() -> int:
    """Return this rank's index in its TP group."""
    return _groups().tp.rank


def get_tensor_model_parallel_world_size() -> int:
    """Return the number of ranks in a TP group."""
    return _groups().tp.size


def get_context_parallel_group() -> ProcessGroup:
    """Return this rank's CP group."""
    return _process_group(_groups().cp)


def get_context_parallel_rank() -> int:
    """Return this rank's index in its CP group."""
    return _groups().cp.rank


def get_context_parallel_world_size() -> int:
    """Return the number of ranks in a CP group."""
    return _groups().cp.size


def get_expert_model_parallel_group() -> ProcessGroup:
    """Return this rank's EP group."""
    return _process_group(_groups().ep)


def get_expert_model_parallel_rank() -> int:
    """Return this rank's index in its EP group."""
    return _groups().ep.rank


def get_expert_model_parallel_world_size() -> int:
    """Return the number of ranks in an EP group."""
    return _groups().ep.size


def get_pipeline_model_parallel_group() -> ProcessGroup:
    """Return this rank's pipeline group."""
    return _process_group(_groups().pp)


def get_pipeline_model_parallel_rank() -> int:
    """Return this rank's index in its pipeline group."""
    return _groups().pp.rank


def get_pipeline_model_parallel_world_size() -> int:
    """Return the number of ranks in a pipeline group."""
    return _groups().pp.size


def get_data_parallel_group(with_context_parallel: bool = False) -> ProcessGroup:
    """Return this rank's DP group, or that of DP x CP."""
    return _process_group(_data_parallel(with_context_parallel))


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    """Return this rank's index in its DP group, or in that of DP x CP."""
    return _data_parallel(with_context_parallel).rank


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    """Return the number of ranks in a DP group, or in that of DP x CP."""
    return _data_parallel(with_context_parallel).size


def get_tensor_model_parallel_src_rank() -> int:
    """Return the global rank of the first member of this rank's TP group."""
    return _groups().tp.ranks[0]


def get_data_parallel_src_rank(with_context_parallel: bool = False) -> int:
    """Return the global rank of the first member of this rank's DP group, or of DP x CP."""
    return _data_parallel(with_context_parallel).ranks[0]


def get_context_parallel_global_ranks() -> list[int]:
    """Return the global ranks of this rank's CP group."""
    return list(_groups().cp.ranks)


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Say whether this rank holds the first stage. No stage is virtual."""
    return _groups().pp.rank == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Say whether this rank holds the last stage. No stage is virtual."""
    return _groups().pp.rank == _groups().pp.size - 1


def get_virtual_pipeline_model_parallel_rank() -> None:
    """Return None, since no stage is virtual."""


def get_virtual_pipeline_model_parallel_world_size() -> None:
    """Return None, since no stage is virtual."""


def model_parallel_is_initialized() -> bool:
    """Say whether a context is current."""
    return open_contexts.current() is not None


is_initialized = model_parallel_is_initialized


def destroy_model_parallel() -> None:
    """Destroy the current context, if there is one. All ranks must call it."""
    if (context := open_contexts.current()) is not None:
        context.destroy()


def _groups() -> Groups:
    return get_parallel_context().groups


def _data_parallel(with_context_parallel: bool) -> Group:
    return _groups().dp_cp if with_context_parallel else _groups().dp


def _process_group(group: Group) -> ProcessGroup:
    """A context for one device has no groups, and None would mean all ranks of the job."""
    return group.process_group or ProcessGroup(HashStore(), 0, 1)
