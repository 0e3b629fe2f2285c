"""Choose among CUDA's fused kernels.

Attention's are called directly, since `scaled_dot_product_attention` returns no log-sum-exp,
has no windows or packed sequences, and turns quadratic without a word.

Internal.
"""

import functools
import sys
from collections.abc import Sequence

import torch
import torch.nn.attention
from torch import Tensor

from mindspeed_mm.backends.grouped_kernel import GroupedKernel
from mindspeed_mm.backends.kernel import HALF_DTYPES, Case, Kernel, block_pattern
from mindspeed_mm.backends.paged_cache import PagedCache
from mindspeed_mm.backends.paged_plan import PagedPlan
from mindspeed_mm.backends.tracing import run_when_traced

from ._alignment import ALIGNMENT
from ._cudnn import CudnnKernel, MaskedCudnnKernel
from ._efficient import EfficientKernel
from ._flash import FlashKernel, attend_to_cache
from ._flex import FlexKernel
from ._grouped import BlackwellGroupedKernel, CudaGroupedKernel

PAGE_SIZE = 256  # FlashAttention 2 reads block tables only for multiples of this

CUDNN = CudnnKernel()
MASKED_CUDNN = MaskedCudnnKernel()
FLASH = FlashKernel()
FLEX = FlexKernel()
EFFICIENT = EfficientKernel()
GROUPED = {9: CudaGroupedKernel(), 10: BlackwellGroupedKernel()}  # by major compute capability


@run_when_traced
def _capability(device: torch.device | str) -> tuple[int, int]:
    # A dry run on fake tensors has no GPU to ask, and assumes a data-centre one.
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (8, 0)


@run_when_traced
def _flash_version() -> str:
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return (current() if current else None) or "FA2"


def _flash_applies(case: Case) -> bool:
    capability, version = _capability(case.device), _flash_version()
    if case.has_mask_tensor or case.dtype not in HALF_DTYPES or capability < (8, 0):
        return False
    if version == "FA2":
        # Other chips lack the shared memory for the backward of wide heads.
        return case.head_dim <= (256 if capability in ((8, 0), (9, 0), (10, 0)) else 192)
    return not case.has_dropout and case.head_dim <= (256 if version == "FA3" else 128)


def choose_kernel(case: Case) -> Kernel | str:
    """Return the fused kernel for the case, or the reason why there is none."""
    if case.dtype == torch.float64:
        return "no fused CUDA kernel takes float64"
    if case.dtype == torch.bfloat16 and _capability(case.device) < (8, 0):
        return "no fused CUDA kernel takes bfloat16 before compute capability 8.0"
    if block_pattern(case) is not None:  # cuDNN would build a plan for the shape of every tile
        return FLEX if _capability(case.device) >= (8, 0) and FLEX.suits(case) else EFFICIENT
    flash_applies = _flash_applies(case)
    if flash_applies and _flash_version() != "FA2":  # the user has asked for it
        return FLASH
    if CUDNN.suits(case):
        return MASKED_CUDNN if case.has_mask_tensor else CUDNN
    return FLASH if flash_applies else EFFICIENT


def choose_grouped_kernel(
    device: torch.device, dtype: torch.dtype, widths: Sequence[int]
) -> GroupedKernel | str:
    """Return the fused kernel for these matrices, or the reason why there is none.

    torch's operator accepts more, but then waits for the device in every call, and loops.
    """
    kernel = GROUPED.get(_capability(device)[0])
    if kernel is None or torch.version.hip or sys.platform == "win32":
        return "torch fuses it only on NVIDIA GPUs of compute capability 9.x or 10.x, under Linux"
    if dtype != torch.bfloat16:
        return f"the fused CUDA kernel takes bfloat16, not {dtype}"
    if any(width % ALIGNMENT for width in widths):
        return f"the fused CUDA kernel needs widths that are multiples of {ALIGNMENT}"
    return kernel


@functools.cache
def _has_block_tables() -> bool:
    # The argument came to the operator before FlashAttention 2 accepted it, so go by the release.
    return torch.__version__ >= "2.13"


def _flash_takes(cache: PagedCache) -> bool:
    _, _, heads, head_dim = cache.keys.shape
    return _flash_applies(Case(cache.keys.device, cache.keys.dtype, heads, head_dim, False, False))


def why_gathered(cache: PagedCache) -> str | None:
    """Say why no kernel reads this cache in place, and what would. None if one does."""
    version, head_dim = _flash_version(), cache.keys.shape[3]
    if not _flash_takes(cache) or head_dim % ALIGNMENT:
        return (
            f"flash attention cannot read {cache.keys.dtype} heads of {head_dim} in place on this "
            f"GPU. It needs half precision, and a multiple of {ALIGNMENT} up to 256"
        )
    if not _has_block_tables():
        return f"torch {torch.__version__} has no block tables. They came with torch 2.13"
    if version == "FA4":
        return "FA4 is not given block tables. Use FlashAttention 2 or 3 to generate"
    if version == "FA2" and cache.block_size % PAGE_SIZE:
        return f"its blocks hold {cache.block_size} tokens. Use a multiple of {PAGE_SIZE}"
    return None


def attend_to_pages(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor | None:
    """Attend with flash, or return None where it does not apply.

    Never with cuDNN, which would build a plan for the new lengths of every step.
    """
    if not _flash_takes(cache):
        return None
    version, in_place = _flash_version(), why_gathered(cache) is None
    return attend_to_cache(q, cache, plan, scale, before, version=version, in_place=in_place)
