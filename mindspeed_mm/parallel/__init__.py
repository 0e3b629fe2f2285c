"""Parallel layouts, which say how the ranks of a job divide a model's work.

In shapes, `s` is the sequence, `b` the batch and `d` the width. `s/cp` is one CP rank's slice of
the sequence. A replica is the TP x CP ranks that work on the same samples.
"""

from ._arguments import add_parallel_arguments, initialize_from_arguments
from ._full_parameter import full_parameter
from ._initialize import initialize_model_parallel
from ._sampler import GlobalBatchSampler
from ._shard_parameter import shard_parameter
from .context import ParallelContext, gathered_parameters, get_parallel_context
from .parameters.sharding import local_parameter
from .partition import Partition
from .recomputation import recompute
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
