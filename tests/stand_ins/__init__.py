"""Strict stand-ins for the NPU's and CUDA's operators, computed on the CPU.

They have the vendors' schemas, limits and conventions, and return NaN where the documentation
leaves a result open. They check our call sites; a run on them is not a run on a device.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from mindspeed_mm.backends import _dispatch as dispatch

from . import cuda, npu
from .common import Call

__all__ = ["Call", "stand_in"]


@contextmanager
def stand_in(device_type, **variant):
    """Send CPU tensors through the call sites of "npu" or "cuda", and yield the list of calls.

    Backward has to run inside the block too. Neither device has a fused kernel for float64.

    Args:
        variant: for "npu", `version` ("2.9" or "2.13"); for "cuda", `flash` ("FA2", "FA3" or
            "FA4"), `capability`, `block_tables` and `cudnn` (a version, such as 91900). The
            default is an A100, and `capability=(9, 0)` an H100 with a current cuDNN.
    """
    calls = []
    with ExitStack() as stack:
        {"npu": npu, "cuda": cuda}[device_type].install(stack, calls, **variant)
        stack.enter_context(patch.dict(dispatch.BACKENDS, cpu=dispatch.BACKENDS[device_type]))
        yield calls
