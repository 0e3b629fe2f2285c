"""The only part of the package that knows which device it runs on.

In shapes, `s` is the sequence (`sq` of the queries, `sk` of the keys), `b` the batch, `h` the query
heads, `hk` the key/value heads and `e` the width of a head. Nothing here communicates between
ranks.
"""

from ._attend import attention, block_backward, block_forward
from ._autocast import autocast_inputs
from ._dispatch import kernel_for
from ._fallback import FallbackError, FallbackWarning, forbid_fallback
from ._grouped import grouped_matmul
from ._paged import paged_attention, preferred_block_size
from ._tiling import merge_blocks
from .cpu.matmul import FewRows, linear
from .derivatives import plain_operators
from .devices import (
    cache_budget,
    collective_library,
    describe_device,
    detect_device_type,
    device_count,
    least_overlapped_elements,
    select_device,
    supports_float64,
    synchronize,
)
from .elementwise import layer_norm, rms_norm, rotate, swiglu
from .generators import device_rng_state, seed_device, set_device_rng_state
from .kernel import KERNEL_LAYOUTS
from .mask import AttentionMask
from .paged_cache import PagedCache
from .paged_plan import PagedPlan
from .profiling import profiler_range

__all__ = [
    "KERNEL_LAYOUTS",
    "AttentionMask",
    "FallbackError",
    "FallbackWarning",
    "FewRows",
    "PagedCache",
    "PagedPlan",
    "attention",
    "autocast_inputs",
    "block_backward",
    "block_forward",
    "cache_budget",
    "collective_library",
    "describe_device",
    "detect_device_type",
    "device_count",
    "device_rng_state",
    "forbid_fallback",
    "grouped_matmul",
    "kernel_for",
    "layer_norm",
    "least_overlapped_elements",
    "linear",
    "merge_blocks",
    "paged_attention",
    "plain_operators",
    "preferred_block_size",
    "profiler_range",
    "rms_norm",
    "rotate",
    "seed_device",
    "select_device",
    "set_device_rng_state",
    "supports_float64",
    "swiglu",
    "synchronize",
]
