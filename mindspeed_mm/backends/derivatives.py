"""The derivatives that fused kernels lack.

Those are second derivatives, forward-mode autograd and `torch.func`.

Plain operators have all three. A transform is active during the forward pass, so the layers switch
to them by themselves. A second derivative is asked for only afterwards, so it is refused unless the
caller has switched beforehand.

Internal.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from .torch_internals import in_forward_mode, in_functorch_transform

Derivatives = tuple[Tensor | None, ...]

TRANSFORMS_NEED_PLAIN_OPERATORS = (
    "torch.func and forward-mode autograd need plain operators, as second derivatives do "
    "(a call inside plain_operators() accepts that)"
)

_plain = False  # for the whole process, because a device's backward pass runs in its own thread


@contextmanager
def plain_operators(enabled: bool = True) -> Iterator[None]:
    """Compute without fused kernels inside a `with` block, so that second derivatives exist.

    Put the forward pass inside the block. Attention then holds all `sq x sk` scores, and ring
    attention all-gathers the keys and values. The switch holds for all threads of the process. All
    ranks must enter the block with the same value.

    Args:
        enabled: False switches back to fused kernels inside the block.
    """
    global _plain
    before, _plain = _plain, enabled
    try:
        yield
    finally:
        _plain = before


def plain_operators_enabled() -> bool:
    return _plain


def is_transformed() -> bool:
    """Say whether `torch.func` or forward-mode autograd is active, outside compiled code."""
    if torch.compiler.is_compiling():
        return False
    # Looking for tangents could make ranks choose differently.
    return in_forward_mode() or in_functorch_transform()


def may_fuse() -> bool:
    """Say whether a first derivative in reverse mode is all that this call has to offer."""
    return not (_plain or is_transformed())


def first_order_only(out: Tensor) -> Tensor:
    """Return the output of a fused operator, whose gradients now refuse to be differentiated."""
    if not torch.compiler.is_compiling() and (node := out.grad_fn) is not None:
        node.register_hook(final_gradients)
    return out


def final_gradients(gradients: Derivatives, sources: Sequence[Tensor | None]) -> Derivatives:
    """Return a fused backward's results, which raise if they are differentiated.

    `once_differentiable` will not do. Its error is not connected to what the results depend on, so
    `autograd.grad` never reaches it and leaves the term out.

    Args:
        sources: what the results were computed from, unless their own graph leads there.
    """
    if not torch.is_grad_enabled():
        return gradients
    return tuple(None if x is None else _RefusesDerivative.apply(x, *sources) for x in gradients)


class _RefusesDerivative(torch.autograd.Function):
    generate_vmap_rule = True  # for batched gradients

    @staticmethod
    def forward(gradient: Tensor, *_: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(
            "A gradient that was taken with create_graph=True is being differentiated, but it has "
            "passed a fused kernel, such as attention's, which has no second derivative. Run the "
            "forward pass inside `with mindspeed_mm.backends.plain_operators():` on every rank."
        )
