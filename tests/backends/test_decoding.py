"""The CPU's forms for the few tokens of a decoding step, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

from mindspeed_mm import backends
from mindspeed_mm.backends import cpu_pages, products
from tests.backends.test_paged import CPU, generate

x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 CPU")


@x86
@pytest.mark.parametrize("features", [256, 259])
@pytest.mark.parametrize(
    ("stored", "rows", "operator"),
    [
        (torch.bfloat16, 1, "quantized::linear_dynamic_fp16"),
        (torch.float16, 40, "quantized::linear_dynamic_fp16"),
        (torch.bfloat16, 200, "aten::linear"),
        (torch.float32, 1, "aten::bmm" if products._IS_AMD else "aten::linear"),
        (torch.float32, 2, "aten::bmm" if products._IS_AMD else "aten::linear"),
        (torch.float32, 5, "aten::bmm"),
        (torch.float32, 40, "aten::bmm"),
    ],
)
def test_each_form_of_the_product_has_float32s_accuracy(features, stored, rows, operator):
    torch.manual_seed(0)
    weight = (0.1 * torch.randn(features, 300)).to(stored).float()
    x, bias = torch.randn(rows, 1, 600)[..., ::2], torch.randn(features)
    with torch.inference_mode(), backends.FewRows([weight], pack=True).in_use(), profile() as ops:
        y = backends.linear(x, weight, bias)
    assert operator in {event.name for event in ops.events()}
    expected = F.linear(x.double(), weight.double(), bias.double())
    assert_close(y, expected.float(), atol=1e-5, rtol=0)


@x86
@pytest.mark.parametrize("scale", [2.0**-30, 2.0**20])
def test_a_row_outside_the_range_of_float16_is_not_packed(scale):
    torch.manual_seed(0)
    weight, x = torch.randn(300, 256).bfloat16().float(), torch.randn(1, 256)
    weight[-1] *= scale

    def product(pack):
        with torch.inference_mode(), backends.FewRows([weight], pack=pack).in_use():
            return backends.linear(x, weight, None)

    assert torch.equal(product(pack=True), product(pack=False))


def test_the_norm_of_one_token():
    x, weight = 1e-3 * torch.randn(1, 1, 24), torch.randn(24)
    with torch.inference_mode():
        y = backends.rms_norm(x.clone(), weight, 1e-5)
    assert_close(y, weight * x / (x.square().mean() + 1e-5).sqrt())


@pytest.mark.parametrize("before", [None, 5])
@pytest.mark.parametrize(
    ("lengths", "shuffled"), [([30], False), ([30], True), ([9, 30, 31], True)]
)
def test_attention_in_place(monkeypatch, lengths, shuffled, before):
    monkeypatch.setattr(cpu_pages, "_FEWEST_SPARSE_TOKENS", 0)
    generate(CPU, lengths, block_size=4, before=before, shuffled=shuffled, chunk=1)
