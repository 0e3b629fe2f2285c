"""Choose the attention kernel for a call."""

import torch
from torch.nn.attention.flex_attention import BlockMask

from ._fallback import report_fallback
from ._quadratic import QUADRATIC
from .derivatives import TRANSFORMS_NEED_PLAIN_OPERATORS, is_transformed, plain_operators_enabled
from .devices import Device, type_of
from .kernel import Case, Kernel, Scores
from .mask import AttentionMask, has_tensor, with_blocks
from .padding import plan_padded
from .registry import BACKENDS

_TYPICAL_LENGTH = 1024


def fused_kernel(case: Case, trains_mask: bool = False) -> Kernel | str:
    """Return the device's kernel for the case, or the reason why there is none."""
    kind = type_of(case.device)
    if kind not in BACKENDS:
        return f"there is no fused kernel for {kind} devices"
    if plain_operators_enabled():
        return "plain_operators() is in effect"
    if is_transformed():
        return TRANSFORMS_NEED_PLAIN_OPERATORS
    if trains_mask:
        return "the mask requires a gradient"
    return BACKENDS[kind].choose_kernel(case)


def choose_kernel(case: Case, trains_mask: bool = False) -> Kernel:
    """Return the kernel to run, after a warning or an error if it falls to the quadratic one."""
    if plain_operators_enabled():
        return QUADRATIC
    choice = fused_kernel(case, trains_mask)
    if isinstance(choice, str):
        report_fallback(choice)
        return QUADRATIC
    return choice


def kernel_for(
    device: Device,
    dtype: torch.dtype,
    head_dim: int,
    mask: AttentionMask | BlockMask | None = None,
    dropout: float = 0.0,
    *,
    num_heads: int = 1,
) -> str:
    """Return the name of the kernel that `attention` would use, such as "cuda_flash".

    Where no fused kernel applies, the name is "quadratic", followed by the reason in parentheses.
    Nothing is computed, and no warning is issued.

    Args:
        device: The device of the queries, such as "cuda".
        dtype: The dtype of the queries.
        head_dim: The width of one head.
        mask: The mask of the call, or a layer's `BlockMask`. Unless it gives the lengths, the
            answer is for self-attention over 1024 tokens.
        dropout: The dropout probability of the call.
        num_heads: The number of query heads on this rank.
    """
    if isinstance(mask, BlockMask):
        mask = with_blocks(AttentionMask(), mask, mask.shape[1])
    mask = mask or AttentionMask()
    tensor = mask.tensor
    scores = Scores(mask, *_lengths(mask), batch=1)
    case = Case(device, dtype, num_heads, head_dim, has_tensor(mask), dropout > 0, scores)
    if (plan := plan_padded(case, head_dim**-0.5, fused_kernel)) is not None:
        return plan[0].name
    choice = fused_kernel(case, tensor is not None and tensor.requires_grad)
    return f"{QUADRATIC.name} ({choice})" if isinstance(choice, str) else choice.name


def _lengths(mask: AttentionMask) -> tuple[int, int]:
    if mask.blocks is not None:
        return len(mask.blocks.rows), len(mask.blocks.columns)
    if mask.tensor is None:
        return _TYPICAL_LENGTH, _TYPICAL_LENGTH
    rows, sk = mask.tensor.shape[2:]
    return sk if rows == 1 else rows, sk
