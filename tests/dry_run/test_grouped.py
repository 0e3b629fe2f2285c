"""What a grouped matmul asks of an NPU, forward and backward."""

import re
from functools import partial

import pytest
import torch

from mindspeed_mm.backends import FallbackWarning, grouped_matmul
from mindspeed_mm.models.common.gmm import npu_group_gemm
from tests.dry_run import counting, run_dry

FUSED = ["aclnnGroupedMatmul"] * 3


def step(device, sizes, function=grouped_matmul, *, width=2048, dtype=torch.bfloat16, place=None):
    x = torch.empty(sum(sizes), width, dtype=dtype, device=device, requires_grad=True)
    stored = x.new_empty(len(sizes), 768, width).requires_grad_()
    on_device = torch.tensor(sizes, dtype=torch.long, device=place or device)
    with counting() as counts:
        out = function(x, stored.mT, on_device)
        out.backward(torch.empty_like(out))
    assert (out.shape, out.dtype) == ((len(x), 768), torch.bfloat16)
    assert (x.grad.dtype, stored.grad.shape) == (dtype, stored.shape)
    assert counts.fallbacks == []
    return counts


def kernels(counts):
    """Their names without the version, which depends on CANN's."""
    return [re.sub(r"V\d$", "", name) for name in counts.kernels]


def test_three_kernels_and_no_wait_for_any_number_of_experts():
    def program(parallel):
        for sizes in ([5, 0], [0, 64] * 64, [1] * 1024):
            for place in (parallel.device, "cpu"):
                counts = step(parallel.device, sizes, npu_group_gemm, place=place)
                assert (kernels(counts), counts.device_waits) == (FUSED, [])

    run_dry(program)


def test_autocast_only_adds_the_casts():
    def program(parallel):
        function = torch.autocast("npu", torch.bfloat16)(grouped_matmul)
        counts = step(parallel.device, [3, 0, 4], function, dtype=torch.float32)
        assert [name for name in kernels(counts) if "Matmul" in name] == FUSED
        assert (len(counts.kernels), counts.device_waits) == (3 + 4, [])

    run_dry(program)


def test_what_the_operator_refuses_for_its_counts_does_not_wait_either():
    def program(parallel):
        for sizes in ([7], [0] * 128, []):
            counts = step(parallel.device, sizes)
            assert len(counts.kernels) <= 3 and counts.device_waits == []
            assert FUSED[0] not in kernels(counts)

    run_dry(program)


def test_the_fallback_waits_once_unless_the_host_knows_the_counts():
    def program(parallel):
        sizes = [3, 0, 4]
        with pytest.warns(FallbackWarning, match="widths from 2 to 65535"):
            assert len(step(parallel.device, sizes, width=65_536).device_waits) == 1
        known = partial(grouped_matmul, host_counts=sizes)
        assert step(parallel.device, sizes, known, width=65_536).device_waits == []

    run_dry(program)


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    def program(parallel):
        function = torch.compile(grouped_matmul, backend="aot_eager", fullgraph=True, dynamic=True)
        step(parallel.device, [3, 0, 4], function)
        with torch.compiler.set_stance("fail_on_recompile"):
            counts = step(parallel.device, [9, 2, 0], function)
        assert (kernels(counts), counts.device_waits) == (FUSED, [])

    run_dry(program)
