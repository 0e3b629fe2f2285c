"""What the allocator itself says of a call: the device's, or on a CPU the C library's."""

import ctypes
import gc
from collections.abc import Callable
from functools import cache

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Heap(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


@cache
def _mallinfo() -> Callable[[], _Heap]:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function is None:
        raise OSError("Counting a CPU's live bytes needs Linux with glibc 2.33 or later.")
    function.restype = _Heap
    return function


def _heap_bytes() -> int:
    heap = _mallinfo()()
    return heap.uordblks + heap.hblkhd


class _HeapWatch(TorchDispatchMode):
    """Reads the heap after each operator. The profiler would miss what gloo's threads free."""

    peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # they come back as the operators that they run
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.peak = max(self.peak, _heap_bytes())
        return result


def _peak_of_one(call: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    if device.type == "cpu":
        before = _heap_bytes()
        with _HeapWatch() as watch:
            call()
        return watch.peak - before
    allocator = torch.get_device_module(device)
    allocator.reset_peak_memory_stats()
    before = allocator.memory_allocated()
    call()
    return allocator.max_memory_allocated() - before


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that are live during `call`, beyond those live before it.

    It is the median of three calls: the first fills caches, and gloo frees some buffers late.
    """
    return sorted(_peak_of_one(call, device) for _ in range(3))[1]
