"""What the package knows about each type of device. Internal."""

import functools
import importlib
import importlib.util
import math
import os
import platform
import sys
import warnings
from datetime import timedelta

import torch

Device = str | torch.device

_DEVICE_VARIABLE = "MINDSPEED_MM_DEVICE"
_COLLECTIVE_LIBRARIES = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}  # in order of preference
_REMEDIES = {
    "npu": (
        "Install the `npu` extra with a CPU build of torch, source CANN's set_env.sh and check "
        "ASCEND_RT_VISIBLE_DEVICES"
    ),
    "cuda": "Install a CUDA build of torch and check the driver and CUDA_VISIBLE_DEVICES",
}


def type_of(device: Device) -> str:
    """Return "npu" for "npu:3", also where torch does not know that device."""
    kind = device.type if isinstance(device, torch.device) else device.partition(":")[0]
    return "npu" if kind == "cuda" and _cuda_means_npu() else kind


def _cuda_means_npu() -> bool:
    """Importing this module sends all of torch's CUDA calls to the NPU."""
    return "torch_npu.contrib.transfer_to_npu" in sys.modules


def _known_type(device: Device, source: str = "device") -> str:
    kind = type_of(device)
    if kind not in _COLLECTIVE_LIBRARIES:
        raise ValueError(
            f"{source}={str(device)!r} is not supported. Use one of {list(_COLLECTIVE_LIBRARIES)}."
        )
    return kind


def _resolved(device: Device) -> torch.device:
    return torch.device(_known_type(device), torch.device(device).index)


@functools.cache
def _load_torch_npu() -> bool:
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"No NPU is used, because torch_npu fails to load: {error}", stacklevel=2)
        return False
    return True


def device_count(type: str) -> int:
    """Return how many devices of a type this process sees. The CPU counts as one.

    Args:
        type: "npu", "cuda" or "cpu".
    """
    kind = _known_type(type)
    if type == "cuda" and _cuda_means_npu():
        return 0
    if kind == "npu" and not _load_torch_npu():
        return 0
    module = torch.get_device_module(kind)
    return module.device_count() if module.is_available() else 0


def detect_device_type() -> str:
    """Return the type of device to use: "npu", "cuda" or "cpu".

    It is the one that the environment variable `MINDSPEED_MM_DEVICE` names. Otherwise it is the
    first of the three that this process sees.
    """
    if chosen := os.environ.get(_DEVICE_VARIABLE, "").strip().lower():
        return _known_type(chosen, _DEVICE_VARIABLE)
    return next(kind for kind in _COLLECTIVE_LIBRARIES if device_count(kind))


def select_device(device: Device | None = None) -> torch.device:
    """Make a device the current one of this process, and return it.

    It raises `RuntimeError` if the process does not see the device.

    Args:
        device: "npu", "cuda" or "cpu", with or without an index. None detects the type. The default
            index is `LOCAL_RANK` modulo the number of devices, so several ranks may share a device.
    """
    if device is None:
        device = detect_device_type()
    kind = _known_type(device)
    if kind == "cpu":
        return torch.device("cpu")
    count = device_count(kind)
    if count == 0:
        raise RuntimeError(
            f"The device {str(device)!r} was requested, but this process sees no {kind} device. "
            f"{_REMEDIES[kind]}, or use 'cpu'."
        )
    index = torch.device(device).index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", "0")) % count
    if index >= count:
        raise RuntimeError(
            f"The device {str(device)!r} was requested, but this process sees {count} {kind} "
            f"device(s). Use an index below {count}, or leave it out."
        )
    torch.get_device_module(kind).set_device(index)
    return torch.device(kind, index)


def collective_library(device: Device) -> str:
    """Return the torch.distributed back end for a device: "hccl", "nccl" or "gloo"."""
    return _COLLECTIVE_LIBRARIES[_known_type(device)]


def set_library_timeouts(library: str, timeout: timedelta) -> None:
    """Before the first process group, make HCCL's own limits follow `timeout` where none is set.

    A collective's limit is just below it, so that HCCL logs the cause before torch_npu's watchdog
    ends the process. Otherwise every group warns.
    """
    if "hccl" in library:
        seconds = math.ceil(timeout.total_seconds())
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(max(seconds - 1, 1), 2**31 - 1)))
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, 120), 7200)))


def supports_float64(device: Device) -> bool:
    """Say whether the device computes in float64. An NPU silently uses float32 instead."""
    return type_of(device) != "npu"


def supports_async_assert(device: Device) -> bool:
    """Say whether the device can check a value itself. For an NPU, torch_npu fetches it."""
    return type_of(device) != "npu"


def synchronize(device: Device) -> None:
    """Wait for the work that is queued on the device."""
    torch.get_device_module(_known_type(device)).synchronize(_resolved(device))


def cache_budget(device: Device) -> int:
    """Return the bytes that a KV cache may take by default.

    That is half of an accelerator's free memory. On a CPU it is 2 GiB, because the ranks share the
    host's memory. There, the cache takes memory only once it is written.
    """
    kind = _known_type(device)
    if kind == "cpu":
        return 2 * 2**30
    free, _ = torch.get_device_module(kind).mem_get_info(_resolved(device))
    return free // 2


def describe_device(device: Device) -> str:
    """Return one line of text about the device, such as its name and its memory."""
    kind = _known_type(device)
    if kind == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU, {vectors}, {torch.get_num_threads()} thread(s)"
    properties = torch.get_device_module(kind).get_device_properties(_resolved(device))
    return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"


def least_overlapped_elements(device: torch.device) -> int:
    """Return the size, in elements on one rank, from which a tensor's collective is overlapped.

    `Schedule(overlap=None)` uses this threshold. The figure for accelerators is an estimate: each
    step of the collective must take longer than the launch of its kernels.
    """
    return 2**19 if device.type == "cpu" else 2**23


def overlapped_head_groups(device: torch.device) -> int:
    """Return in how many groups of heads attention hides its all-to-alls.

    Little hides the first group's arrival and the last one's return, so small groups wait less. But
    each costs four to eight all-to-alls in a step, and an accelerator pays for every launch.
    """
    return 3 if device.type == "cpu" else 2
