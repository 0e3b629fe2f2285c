"""Layouts: which rank holds which weights and tokens, and how they communicate.

The names exported here are public. The submodules are not.
"""

from .arguments import add_parallel_arguments, initialize_from_arguments
from .context import ParallelContext, gathered_parameters, get_parallel_context
from .gathered import full_parameter
from .initialize import initialize_model_parallel
from .layer import shard_parameter
from .parameters.sharding import local_parameter
from .partition import Partition
from .recomputation import recompute
from .sampler import GlobalBatchSampler
from .settings import Schedule

__all__ = [
    "GlobalBatchSampler",
    "ParallelContext",
    "Partition",
    "Schedule",
    "add_parallel_arguments",
    "full_parameter",
    "gathered_parameters",
    "get_parallel_context",
    "initialize_from_arguments",
    "initialize_model_parallel",
    "local_parameter",
    "recompute",
    "shard_parameter",
]
