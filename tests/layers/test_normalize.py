import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from mindspeed_mm.models.common.normalize import FP32LayerNorm, LlamaRMSNorm, normalize
from tests.stand_ins import stand_in


def test_normalize_builds_what_it_is_asked_for():
    assert type(normalize(64)) is nn.GroupNorm
    assert normalize(6, eps=0.1, norm_type="layernorm").eps == 0.1
    assert not list(normalize(6, affine=False, norm_type="rmsnorm").parameters())
    assert not list(FP32LayerNorm(6, elementwise_affine=False).parameters())
    for options in ({"norm_type": "batchnorm"}, {"gather": True}):
        with pytest.raises(ValueError, match="norm_type="):
            normalize(64, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_statistics_are_taken_in_at_least_float32(dtype):
    x = (300 * torch.randn(5, 64)).to(dtype)  # its squares overflow float16
    exact = x.double()
    rms = exact / (exact.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    centred = (exact - exact.mean(-1, keepdim=True)) / (exact.var(-1, False, True) + 1e-6).sqrt()
    assert_close(LlamaRMSNorm(64).to(dtype)(x), rms.to(dtype))
    assert_close(FP32LayerNorm(64).to(dtype)(x), centred.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_centred_norm_is_that_of_transformers(dtype):
    ours, theirs = normalize(64, norm_type="zero_centered_rmsnorm"), Qwen3_5RMSNorm(64)
    assert_close(ours.state_dict(), theirs.state_dict())
    theirs.weight = ours.weight = nn.Parameter(0.01 * torch.randn(64, dtype=dtype))
    x = torch.randn(5, 64, dtype=dtype)
    with stand_in("npu") as calls:
        fused = ours(x)
    assert [call.op for call in calls] == ["npu_rms_norm"]
    for actual in (ours(x), fused):
        assert_close(actual, theirs(x))
        # Rounding the factor to 16 bits would change a large part of the results.
        assert dtype == torch.float32 or (actual != theirs(x)).float().mean() < 0.02


@pytest.mark.parametrize("norm_type", ["layernorm", "rmsnorm"])
def test_a_norm_without_weights_still_knows_its_width(norm_type):
    with pytest.raises(ValueError, match=r"\[3, 9\], but the norm is 4 wide"):
        normalize(4, affine=False, norm_type=norm_type)(torch.ones(3, 9))


@pytest.mark.parametrize("affine", [True, False])
def test_a_layer_norm_may_span_several_axes(affine):
    x = torch.randn(2, 3, 4)
    norm = normalize((3, 4), affine=affine, norm_type="layernorm")
    assert_close(norm(x), nn.LayerNorm((3, 4), eps=1e-6)(x))
