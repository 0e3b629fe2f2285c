"""Ascend's fused operators. Every call is valid from torch_npu 2.9 on.

A tensor on an NPU means that torch_npu is loaded, so the operators are reached through
`torch.ops.npu`, which torch.compile can trace.

Internal.
"""

from ._elementwise import rms_norm as rms_norm
from ._elementwise import rotate as rotate
from ._elementwise import swiglu as swiglu
from ._elementwise import takes_swiglu as takes_swiglu
from ._fusion import FUSION as FUSION
from ._fusion import choose_kernel as choose_kernel
from ._grouped import choose_grouped_kernel as choose_grouped_kernel
from ._paged import PAGE_SIZE as PAGE_SIZE
from ._paged import attend_to_pages as attend_to_pages
