"""A collective as two autograd nodes. One starts it, and the other waits for it.

In backward the two swap roles, so whatever overlaps a collective in forward overlaps its adjoint.
Backward therefore sends in the reverse order of forward's waits: all ranks must wait, as well as
start, in one order.

Internal.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends import profiler_range
from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.torch_internals import current_saver
from mindspeed_mm.parallel.mesh.group import Group

from .linear_maps import linear_map
from .transport import Pending


class Collective:
    """A linear map of the tensors of a group's ranks. A subclass gives `_launch` and `adjoint`."""

    name: str
    group: Group

    def adjoint(self) -> Collective:
        raise NotImplementedError

    def _launch(self, x: Tensor) -> Pending:
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.group.size == 1 else self.start(x)()

    def start(self, x: Tensor) -> Pending:
        """Start under autograd. Call the result once, to wait."""
        if self.group.size == 1:
            return lambda: x
        if is_transformed():  # a tangent or a batch cannot pass between the two nodes
            result = linear_map(x, self._complete, self.adjoint()._complete)
            return lambda: result
        # A compiler derives the backward from the operators, and places the waits itself.
        if torch.compiler.is_compiling() or not (x.requires_grad and torch.is_grad_enabled()):
            return self.launch(x)
        in_flight: list[Pending] = []
        link = _Start.apply(x, self, in_flight)
        return lambda: _Wait.apply(link, self, in_flight)

    def launch(self, x: Tensor) -> Pending:
        """Start outside autograd."""
        with profiler_range(f"mindspeed_mm::{self.name}.start"):
            finish = self._launch(x)

        def wait() -> Tensor:
            with profiler_range(f"mindspeed_mm::{self.name}.wait"):
                return finish()

        return wait

    def _complete(self, x: Tensor) -> Tensor:
        return self.launch(x)()


class _Start(torch.autograd.Function):
    """Starts a collective in forward, and waits for its adjoint in backward.

    The data passes to `_Wait` by a list; the empty tensor between the two only orders them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Collective, in_flight: list[Pending]) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.append(collective.launch(x))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.in_flight.pop()(), None, None


class _Wait(torch.autograd.Function):
    """Waits for a collective in forward, and starts its adjoint in backward.

    A checkpoint recomputes when the first saved tensor is read, and stops at the last one. The
    link is saved and read so that all ranks repeat the same collectives at the same point, whatever
    a hook on one of them saves. Elsewhere it is not, so a second backward needs no `retain_graph`.
    """

    @staticmethod
    def forward(ctx: Any, link: Tensor, collective: Collective, in_flight: list[Pending]) -> Tensor:
        ctx.collective, ctx.in_flight = collective, in_flight
        ctx.saves = current_saver() is not None
        if ctx.saves:
            ctx.save_for_backward(link)
        return in_flight.pop()().detach()  # autograd forbids in-place ops on a Function's views

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.saves:
            (_,) = ctx.saved_tensors
        ctx.in_flight.append(ctx.collective.adjoint().start(grad))
        return grad.new_empty(0), None, None


def after_checkpointed_collectives(x: Tensor) -> Tensor:
    """Return the result of inner checkpoints that communicate, and save as `_Wait` does.

    What their waits save belongs to them, so an outer checkpoint needs a tensor of its own.
    """
    needed = x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    in_checkpoint = needed and current_saver() is not None and not is_transformed()
    return _SavesALink.apply(x) if in_checkpoint else x


class _SavesALink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (_,) = ctx.saved_tensors
        return grad
