"""Named ranges in the profiler's trace. Internal."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .torch_internals import is_profiling


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """Name a range in the profiler's trace. Next to free when no profiler runs."""
    if torch.compiler.is_compiling() or not is_profiling():
        return nullcontext()
    return torch.profiler.record_function(name)
