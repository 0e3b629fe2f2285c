"""The NPU and CUDA call sites under TP x CP, against stand-ins that compute on the CPU.

`test_hardware` runs the same cases on whatever device the machine has.
"""

from dataclasses import replace

import pytest
import torch

from mindspeed_mm import backends
from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import HYBRID, RING, Case, compare
from tests.stand_ins import stand_in

CASES = [
    Case(length=11, heads=6, kv_heads=3, norm="rmsnorm"),
    Case(length=11, causal=True, call="recompute"),
    Case(length=7, mask="keys", causal=True),
    Case(length=7, mask="additive", key="all"),
    Case(length=9, mask="heads", key="whole"),
    Case(length=12, documents=(0, 7, 8, 12), causal=True),
    Case(length=13, window=3, causal=True),
    Case(length=3, heads=3, call="checkpoint"),
]
LAYOUTS = {
    "tp2-ulysses2": {"tp": 2, "cp": 2},
    "ring3": {"cp": 3, **RING},
    "hybrid": {"cp": 4, **HYBRID},
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2}


def compare_all(parallel, dtype, fa_layout="sbh"):
    for case in CASES:
        # Without RoPE the gradient of the key's bias is zero, and all that shows of it is rounding.
        case = replace(case, rope=True, options={"fa_layout": fa_layout})
        compare(parallel, case, case.build().to(dtype), TOLERANCE[dtype])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_npu_stand_in(layout):
    def check(parallel):
        for fa_layout in backends.KERNEL_LAYOUTS:
            with stand_in("npu") as calls:
                compare_all(parallel, torch.float32, fa_layout)
            seen = {(c.op, c.input_layout) for c in calls if "fusion_attention" in c.op}
            assert ("npu_fusion_attention", fa_layout.upper()) in seen
            assert ("npu_fusion_attention_grad", fa_layout.upper()) in seen

    run_ranks(check, **layout, device="cpu")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_cuda_stand_in(layout):
    def check(parallel):
        for dtype, flash in (
            (torch.float32, {}),
            (torch.float16, {}),
            (torch.float16, {"flash": "FA3"}),
        ):
            with stand_in("cuda", **flash) as calls:
                compare_all(parallel, dtype)
            kind = "flash" if dtype == torch.float16 else "efficient"
            assert any(kind in call.op and "backward" in call.op for call in calls)

    run_ranks(check, **layout, schedule=Schedule(overlap=True), device="cpu")


def test_the_npu_is_told_the_head_count_after_the_exchange():
    def check(parallel):
        case = Case(heads=8)
        with stand_in("npu") as calls:
            compare(parallel, case, case.build().float(), 1e-5)
        assert {call.head_num for call in calls if "fusion_attention" in call.op} == {2}

    run_ranks(check, tp=2, cp=2, device="cpu")


@pytest.mark.skipif(backends.detect_device_type() == "cpu", reason="no NPU or GPU here")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_hardware(layout, dtype):
    run_ranks(compare_all, dtype, **layout, schedule=Schedule(overlap=True))


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_npus_swiglu_gets_the_gate_first(overlap, lora):
    def check(parallel):
        layer = FeedForward(6, activation_fn="swiglu", inner_dim=7, sequence_dim=1)
        if lora:
            add_lora(layer, 2, freeze=False)
        layer.load_state_dict({k: torch.randn_like(w) for k, w in full_state_dict(layer).items()})
        x, upstream = parallel.split_sequence(torch.randn(2, 3, 9, 6), 2)
        leaves = [x.requires_grad_(), *layer.parameters()]

        def results():
            out = layer(x)
            return out, torch.autograd.grad(out, leaves, upstream)

        with stand_in("npu") as calls:
            fused = results()
        assert {(call.op, call.dim) for call in calls} == {("npu_swiglu", 0)}
        torch.testing.assert_close(fused, results(), rtol=1e-4, atol=1e-4)

    run_ranks(check, tp=2, schedule=Schedule(overlap=overlap), device="cpu")
