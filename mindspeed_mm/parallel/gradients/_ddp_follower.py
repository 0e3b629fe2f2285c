"""Record which gradients torch's DDP has averaged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.backends.torch_internals import call_after_backward, ddp_parameters
from mindspeed_mm.parallel.parameters.parameter_state import Left, state_of


def follow_ddp(wrapper: DistributedDataParallel) -> None:
    """Call this while the wrapper is built: it never averages a parameter that is frozen then."""
    follower = _Follower()
    wrapper.register_forward_pre_hook(follower.before_forward)
    for parameter in ddp_parameters(wrapper):
        if parameter.requires_grad:
            if parameter.grad is None:
                state_of(parameter).record_progress(parameter, Left.TP)
                state_of(parameter).is_spent = True  # whatever comes next is a new gradient
            parameter.register_post_accumulate_grad_hook(follower.after_gradient)


class _Follower:
    """DDP skips a backward pass under `no_sync`, or if the forward pass went round the wrapper."""

    def __init__(self) -> None:
        self._expected = False
        self._accumulated: set[Tensor] = set()

    def before_forward(self, wrapper: Any, _: Any) -> None:
        if torch.is_grad_enabled():
            self._expected = wrapper.require_backward_grad_sync

    def after_gradient(self, parameter: Tensor) -> None:
        self._accumulated.add(parameter)
        if self._expected:
            self._expected = False
            self._fill_dropped_gradients()
            # DDP writes the means in a callback that it has yet to queue, so ours queues again.
            call_after_backward(lambda: call_after_backward(self._after_backward))

    def _fill_dropped_gradients(self) -> None:
        """DDP insists on each gradient that it saw under `no_sync`, even after `zero_grad`."""
        for parameter in self._accumulated:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
                state_of(parameter).is_placeholder = True

    def _after_backward(self) -> None:
        while self._accumulated:
            parameter = self._accumulated.pop()
            if state_of(parameter).is_placeholder and not parameter.requires_grad:
                parameter.grad, state_of(parameter).is_placeholder = None, False
            state_of(parameter).record_progress(parameter, Left.TP)
