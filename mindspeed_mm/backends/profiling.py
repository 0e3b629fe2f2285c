"""Named ranges in the profiler's trace. Internal."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .torch_internals import is_profiling


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """Return a context manager that shows its block as `name` in the trace of torch's profiler.

    It costs almost nothing while no profiler runs, and does nothing in compiled code.
    """
    if torch.compiler.is_compiling() or not is_profiling():
        return nullcontext()
    return torch.profiler.record_function(name)
