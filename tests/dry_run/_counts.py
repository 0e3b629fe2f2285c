"""What a block of code asks of the device, of HCCL and of the other hosts."""

import contextlib
import ctypes
import functools
import re
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

_MATMUL_OR_ATTENTION = re.compile(r"aclnn(\w*(Matmul|MatMul|Attention)|Mm|Addmm|Baddbmm)")
_COLLECTIVE_METHOD = re.compile(
    r"_?(all_?(gather|reduce|to_?all)|(monitored_)?barrier|broadcast|gather|recv|reduce|scatter|send)"
)


@dataclass(frozen=True)
class Call:
    """One call. `kind` is that of a list in `Counts`, or "queued copy", "event", "stream wait"."""

    kind: str
    name: str
    stream: int = 0
    event: int = 0
    bytes: int = 0  # a kernel's tensors, a copy, or what this rank passes into a collective


def _names(kind):
    return property(lambda self: [call.name for call in self.calls if call.kind == kind])


@dataclass
class Counts:
    """The calls in the order in which the host made them, and their names by kind."""

    calls: list[Call] = field(default_factory=list)
    peak_memory: int = 0  # the most bytes that tensors took beyond those at the start

    kernels = _names("kernel")  # "aclnnMm", or "aclop..." for one that is compiled at run time
    collectives = _names("collective")  # "HcclAllGather", "HcclAlltoAllV", "HcclSend"
    device_waits = _names("device wait")  # of the host; each blocking copy has one
    blocking_copies = _names("blocking copy")  # "to host" or "to device"
    host_messages = _names("host message")  # methods of gloo groups
    fallbacks = _names("fallback")  # operators that ran on the CPU: "aten::_assert_async"
    communicators = _names("communicator")  # those that were formed

    @property
    def overlapped_collectives(self):
        """The collectives with a matmul or attention between their start and the wait for them."""
        return [
            call.name
            for index, call in enumerate(self.calls)
            if call.kind == "collective"
            and any(_MATMUL_OR_ATTENTION.match(c.name) for c in self.calls_in_flight(index))
        ]

    def calls_in_flight(self, index):
        """The calls between the collective `calls[index]` and the first wait that covers it."""
        stream, ends = self.calls[index].stream, set()
        for call in self.calls[index + 1 :]:
            if call.kind == "event":  # torch_npu reuses events
                (ends.add if call.stream == stream else ends.discard)(call.event)
            elif call.kind == "device wait" or (call.kind == "stream wait" and call.event in ends):
                return
            yield call

    def __repr__(self):
        kinds = dict(Counter(call.kind for call in self.calls))
        return f"Counts({kinds}, {dict(Counter(self.collectives))}, peak_memory={self.peak_memory})"


@contextlib.contextmanager
def counting():
    """On a dry rank, yield `Counts` that are filled when the block ends. Blocks do not nest."""
    counts = Counts()
    torch.npu.reset_peak_memory_stats()
    allocated = torch.npu.memory_allocated()
    with _logging_host_messages():
        _cann().dry_start_log()
        try:
            yield counts
        finally:
            lines = _cann().dry_end_log().decode().splitlines()
    for kind, name, *numbers in (line.split("\t") for line in lines):
        counts.calls.append(Call(kind, name, *map(int, numbers)))
    counts.peak_memory = torch.npu.max_memory_allocated() - allocated


@contextlib.contextmanager
def supplying(values):
    """Inside, an all-gather of as many bytes as this CPU tensor gets its values from every rank."""
    _cann().dry_supply(values.data_ptr(), values.nbytes)
    try:
        yield
    finally:
        _cann().dry_supply(None, 0)


def mark(name):
    """Put a call of the kind "mark" into the log, to tell parts of a counted block apart."""
    _log("mark", name)


def open_communicators():
    """How many HCCL communicators this rank holds. One is the world's, from `run_dry`'s barrier."""
    return _cann().dry_communicators()


@functools.cache
def _cann():
    library = ctypes.CDLL("libcann.so")
    library.dry_log.argtypes = [ctypes.c_char_p] * 2 + [ctypes.c_size_t] * 3
    library.dry_supply.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.dry_end_log.restype = ctypes.c_char_p
    return library


def _log(kind, name):
    _cann().dry_log(kind.encode(), name.encode(), 0, 0, 0)


def _logging_host_messages():
    def logged(name):
        method = getattr(dist.ProcessGroup, name)

        def call(group, *args, **kwargs):
            if dist.get_backend(group) == "gloo":
                _log("host message", name)
            return method(group, *args, **kwargs)

        return call

    names = filter(_COLLECTIVE_METHOD.match, dir(dist.ProcessGroup))
    return mock.patch.multiple(dist.ProcessGroup, **{name: logged(name) for name in names})
