"""torch_npu's own derivatives are first derivatives only."""

import pytest
import torch

from mindspeed_mm import backends
from tests.dry_run import run_dry


def test_each_fused_operator_refuses_a_second_derivative_and_can_be_switched_off():
    def program(parallel):
        x = torch.empty(16, 2, 2, 64, device=parallel.device, requires_grad=True)
        table, weight = x.new_empty(16, 1, 1, 64), x.new_empty(64)

        def differentiate_twice(operator):
            out = operator(x * x).sum()  # its gradient depends on x only by what it has saved
            (slope,) = torch.autograd.grad(out, x, create_graph=True)
            return torch.autograd.grad((slope * slope).sum(), x)[0]

        for operator in (
            lambda x: backends.attention(x, x, x),
            lambda x: backends.rms_norm(x, weight, 1e-6),
            lambda x: backends.rotate(x, table, table, False),
            lambda x: backends.swiglu(x, x),
        ):
            with pytest.raises(RuntimeError, match="second derivative"):
                differentiate_twice(operator)
            with backends.plain_operators():
                assert differentiate_twice(operator).shape == x.shape

    run_dry(program)
