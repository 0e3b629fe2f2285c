"""Megatron's calling conventions, for code that is ported from MindSpeed-MM.

These names are a thin adapter onto the current `ParallelContext`. New code does not need them.
"""

from mindspeed_mm.random import set_random_seed

from . import mapping, mpu, tensor_parallel
from ._arguments import get_args, parse_args, set_args
from ._config import core_transformer_config_from_args
from ._initialize import initialize_model_parallel
from .tensor_parallel import model_parallel_cuda_manual_seed

__all__ = [
    "core_transformer_config_from_args",
    "get_args",
    "initialize_model_parallel",
    "mapping",
    "model_parallel_cuda_manual_seed",
    "mpu",
    "parse_args",
    "set_args",
    "set_random_seed",
    "tensor_parallel",
]
