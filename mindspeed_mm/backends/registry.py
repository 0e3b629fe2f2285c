"""Which back end serves each type of device. Internal."""

from types import ModuleType

from . import cpu, cuda, npu

# Each module has `choose_kernel`, `choose_grouped_kernel`, `attend_to_pages` and `PAGE_SIZE`.
BACKENDS: dict[str, ModuleType] = {"npu": npu, "cuda": cuda, "cpu": cpu, "meta": cpu}
