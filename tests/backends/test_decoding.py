"""Decoding against float64: the CPU's forms for a step's few tokens, and the engine on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

from mindspeed_mm import backends
from mindspeed_mm.backends.cpu import _paged as cpu_pages
from mindspeed_mm.models import from_transformers
from tests.backends.targets import both, on
from tests.backends.test_paged import CPU, generate
from tests.inference.helpers import PROMPTS, byte_tokenizer, complete, engine_for, tiny_model

x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 CPU")


@x86
@pytest.mark.parametrize("features", [256, 259])
@pytest.mark.parametrize(
    ("stored", "rows", "operator"),
    [
        (torch.bfloat16, 1, "quantized::linear_dynamic_fp16"),
        (torch.float16, 40, "quantized::linear_dynamic_fp16"),
        (torch.bfloat16, 200, "aten::linear"),
        (torch.float32, 1, "aten::bmm"),
        (torch.float32, 2, "aten::bmm"),
        (torch.float32, 5, "aten::bmm"),
        (torch.float32, 40, "aten::bmm"),
    ],
)
def test_each_form_of_the_matmul_has_float32s_accuracy(features, stored, rows, operator):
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

    def matmul(pack):
        with torch.inference_mode(), backends.FewRows([weight], pack=pack).in_use():
            return backends.linear(x, weight, None)

    assert torch.equal(matmul(pack=True), matmul(pack=False))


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


@on(both("cuda", torch.float16))
@pytest.mark.filterwarnings("ignore:Every step of generation copies")
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_engine_decodes_a_batch_of_long_prompts(target, kv_heads):
    heads = {"num_attention_heads": 4, "num_key_value_heads": kv_heads, "head_dim": 16}
    model = tiny_model(**heads, max_position_embeddings=512, initializer_range=0.1).half().double()
    prompts = [PROMPTS[3] * 15, PROMPTS[0], PROMPTS[2] * 2]  # the first takes two blocks
    ours = from_transformers(model, target.dtype, device=target.device)
    engine = engine_for(ours, block_size=None, num_blocks=8)
    results = complete(engine, prompts, max_new_tokens=4, output_logits=True)
    for prompt, result in zip(prompts, results, strict=True):
        ids = byte_tokenizer().encode(prompt) + result.token_ids[:-1]
        expected = model(torch.tensor([ids])).logits[0, -len(result.token_ids) :]
        target.assert_close(result.logits, expected)
