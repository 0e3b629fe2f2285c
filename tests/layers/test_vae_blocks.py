"""The VAE blocks against their formulas, which read the weights by MindSpeed-MM's keys."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from mindspeed_mm.models.common import updownsample as sampling
from mindspeed_mm.models.common import wavelet
from mindspeed_mm.models.common.activations import Sigmoid
from mindspeed_mm.models.common.attention import CausalConv3dAttnBlock, Conv2dAttnBlock
from mindspeed_mm.models.common.conv import CausalConv3d, Conv2d
from mindspeed_mm.models.common.distrib import DiagonalGaussianDistribution
from mindspeed_mm.models.common.resnet_block import ResnetBlock2D, ResnetBlock3D
from mindspeed_mm.parallel import ParallelContext

C, EPS = 8, 0.01
NORM = {"num_groups": 2, "eps": EPS}
SCALE_3D = torch.tensor(0.3536).item()
BANDS_2D, BANDS_3D = ["aa", "ad", "da", "dd"], ["h", "g", "hh", "gh", "h_v", "g_v", "hh_v", "gh_v"]


class Weights(dict):
    """A state dict that notes which keys a formula reads."""

    def __init__(self, module):
        super().__init__(module.state_dict(keep_vars=True))
        self.read = set()

    def pair(self, name):
        keys = [f"{name}.{kind}".lstrip(".") for kind in ("weight", "bias")]
        return [self.take(key) for key in keys]

    def take(self, key):
        self.read.add(key)
        return self[key]


def history(x, window, stride=1):
    """For each output frame, the input frames that it reads."""
    ends = range(0, x.shape[2], stride)
    return [x[:, :, [max(t - back, 0) for back in reversed(range(window))]] for t in ends]


def conv2(w, name, x, **options):
    weight, bias = w.pair(name)
    return torch.stack([F.conv2d(f, weight, bias, **options) for f in x.unbind(2)], 2)


def conv3(w, name, x, stride=(1, 1, 1), padding=0):
    weight, bias = w.pair(name)
    windows = history(x, weight.shape[2], stride[0])
    frames = [
        F.conv2d(frames.flatten(1, 2), weight.flatten(1, 2), bias, stride[1:], padding)
        for frames in windows
    ]
    return torch.stack(frames, 2)


def causal(w, name, x, **options):
    return conv3(w, f"{name}.conv", x, **options)


def standardise(w, name, x, dims, groups):
    grouped = x.unflatten(1, (groups, -1))  # [b, group, c, frames, height, width]
    centred = grouped - grouped.mean(dims, keepdim=True)
    x = (centred / (centred.square().mean(dims, keepdim=True) + EPS).sqrt()).flatten(1, 2)
    weight, bias = (p.view(-1, 1, 1, 1) for p in w.pair(name))
    return x * weight + bias


frame_norm = partial(standardise, dims=(2, 4, 5), groups=2)
video_norm = partial(standardise, dims=(2, 3, 4, 5), groups=2)


def pixel_norm(w, name, x):
    return standardise(w, f"{name}.norm", x, dims=2, groups=1)


def silu(x):
    return x / (1 + (-x).exp())


def resnet(w, x, conv, norm, shortcut=None, act=silu):
    hidden = conv(w, "conv1", act(norm(w, "norm1", x)), padding=1)
    hidden = conv(w, "conv2", act(norm(w, "norm2", hidden)), padding=1)
    if shortcut:
        x = conv(w, shortcut, x, padding=int(shortcut == "conv_shortcut"))
    return x + hidden


def attention(w, x, conv, norm):
    q, k, v = (conv(w, name, norm(w, "norm", x)).flatten(3) for name in "qkv")
    weights = (torch.einsum("bcti,bctj->btij", q, k) / C**0.5).softmax(-1)
    return x + conv(w, "proj_out", torch.einsum("btij,bctj->bcti", weights, v).reshape(x.shape))


def nearest(x, factor=2):
    return x.repeat_interleave(factor, -1).repeat_interleave(factor, -2)


def linear(x, dim):
    at = torch.arange(x.shape[dim])
    sides = [x.index_select(dim, (at + step).clamp(0, len(at) - 1)) for step in (-1, 1)]
    return torch.stack([0.75 * x + 0.25 * side for side in sides], dim + 1).flatten(dim, dim + 1)


def longer(x):
    return torch.cat([x[:, :, :1], linear(x[:, :, 1:], 2)], 2)


def average(x, window=3, stride=2):
    return torch.stack([frames.mean(2) for frames in history(x, window, stride)], 2)


def far(x):
    return F.pad(x, (0, 1, 0, 1))


def mix(w, fixed, learned):
    return torch.lerp(learned, fixed, w.take("mix_factor").sigmoid())


def pairs(x, dim, sign):
    first, second = x.unfold(dim, 2, 2).unbind(-1)
    return first + sign * second


def unpair(x, dim, sign):
    return torch.stack([x, sign * x], dim + 1).flatten(dim, dim + 1)


SIGNS_2D = [(1, 1), (-1, 1), (1, -1), (-1, -1)]
SIGNS_3D = list(itertools.product((1, -1), repeat=3))


def haar_2d(w, x):
    w.read.update(BANDS_2D)
    return torch.cat([pairs(pairs(x, 3, i), 4, j) for i, j in SIGNS_2D], 1) / 2


def inverse_haar_2d(w, x):
    w.read.update(BANDS_2D)
    bands = zip(x.chunk(4, 1), SIGNS_2D, strict=True)
    return sum(unpair(unpair(band, 3, i), 4, j) for band, (i, j) in bands) / 2


def haar_3d(w, x):
    w.read.update(f"{name}_conv.conv.weight" for name in BANDS_3D)
    x = torch.cat([x[:, :, :1], x], 2)
    return (
        torch.cat([pairs(pairs(pairs(x, 2, t), 3, i), 4, j) for t, i, j in SIGNS_3D], 1) * SCALE_3D
    )


def inverse_haar_3d(w, x, start=1):
    w.read.update(BANDS_3D)
    bands = zip(x.chunk(8, 1), SIGNS_3D, strict=True)
    video = sum(unpair(unpair(unpair(band, 2, t), 3, i), 4, j) for band, (t, i, j) in bands)
    return video[:, :, start:] * SCALE_3D


CASES = {
    "sigmoid": (Sigmoid, lambda w, x: silu(x)),
    "conv_2d": (partial(Conv2d, C, 3, stride=2), lambda w, x: conv2(w, "", x, stride=2)),
    "causal_conv": (
        partial(CausalConv3d, C, 3, (4, 3, 2), stride=(3, 1, 2), padding=(0, 2, 1)),
        lambda w, x: conv3(w, "conv", x, (3, 1, 2), (2, 1)),
    ),
    "resnet_2d": (
        partial(ResnetBlock2D, 0.0, C, None, act_type="relu", **NORM),
        partial(resnet, conv=conv2, norm=frame_norm, act=torch.relu),
    ),
    "resnet_2d_narrower": (
        partial(ResnetBlock2D, 0.0, C, 6, norm_type="aelayernorm", **NORM),
        partial(resnet, conv=conv2, norm=pixel_norm, shortcut="nin_shortcut"),
    ),
    "resnet_3d": (
        partial(ResnetBlock3D, C, 6, **NORM),
        partial(resnet, conv=causal, norm=video_norm, shortcut="nin_shortcut"),
    ),
    "resnet_3d_wf": (
        partial(
            ResnetBlock3D, C, 6, 3, 1, 1, 2, EPS, True, True, 0, "aelayernorm", "WfCausalConv3d"
        ),
        partial(resnet, conv=causal, norm=pixel_norm, shortcut="conv_shortcut"),
    ),
    "attention_2d": (
        partial(Conv2dAttnBlock, C, C, kernel_size=3, padding=1, **NORM),
        partial(attention, conv=partial(conv2, padding=1), norm=frame_norm),
    ),
    "attention_2d_of_flux": (
        partial(Conv2dAttnBlock, C, C, use_sdp_attention=True, **NORM),
        partial(attention, conv=conv2, norm=frame_norm),
    ),
    "attention_3d": (
        partial(CausalConv3dAttnBlock, C, C, (2, 1, 1), **NORM),
        partial(attention, conv=causal, norm=video_norm),
    ),
    "up": (partial(sampling.Upsample, C, 3), lambda w, x: conv2(w, "conv", nearest(x), padding=1)),
    "down": (
        partial(sampling.Downsample, C, 3, conv_type="WfCausalConv3d"),
        lambda w, x: conv2(w, "conv", far(x), stride=2),
    ),
    "undown": (
        partial(sampling.Downsample, C, 3, undown=True),
        lambda w, x: conv2(w, "conv", x, padding=1),
    ),
    "spatial_down": (
        partial(sampling.SpatialDownsample2x, C, 3),
        lambda w, x: causal(w, "conv", far(x), stride=(1, 2, 2)),
    ),
    "spatial_up": (
        partial(sampling.SpatialUpsample2x, C, 3),
        lambda w, x: causal(w, "conv", nearest(x), padding=1),
    ),
    "unup": (
        partial(sampling.SpatialUpsample2x, C, 3, 3, 2, unup=True),
        lambda w, x: causal(w, "conv", x, stride=(1, 2, 2), padding=1),
    ),
    "time_down": (partial(sampling.TimeDownsample2x, 4, 3), lambda w, x: average(x, 4, 3)),
    "time_up": (sampling.TimeUpsample2x, lambda w, x: longer(x)),
    "time_down_res": (
        partial(sampling.TimeDownsampleRes2x, C, C),
        lambda w, x: mix(w, average(x), conv3(w, "conv", x, (2, 1, 1), 1)),
    ),
    "time_up_res": (
        partial(sampling.TimeUpsampleRes2x, C, C),
        lambda w, x: mix(w, longer(x), causal(w, "conv", longer(x), padding=1)),
    ),
    "down_3d": (
        partial(sampling.Spatial2xTime2x3DDownsample, C, 3),
        lambda w, x: causal(w, "conv", far(x), stride=(2, 2, 2)),
    ),
    "up_3d": (
        partial(sampling.Spatial2xTime2x3DUpsample, C, 3),
        lambda w, x: causal(w, "conv", longer(linear(linear(x, 3), 4)), padding=1),
    ),
    "haar_2d": (wavelet.HaarWaveletTransform2D, haar_2d),
    "haar_3d": (wavelet.HaarWaveletTransform3D, haar_3d),
    "inverse_haar_2d": (wavelet.InverseHaarWaveletTransform2D, inverse_haar_2d),
    "inverse_haar_3d": (wavelet.InverseHaarWaveletTransform3D, inverse_haar_3d),
    "inverse_haar_3d_later_chunk": (
        partial(wavelet.InverseHaarWaveletTransform3D, True, False),
        partial(inverse_haar_3d, start=0),
    ),
}


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    upstream = torch.randn_like(expected)
    ours, theirs = (
        torch.autograd.grad(y, leaves, upstream, retain_graph=True) for y in (actual, expected)
    )
    assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "frames", [pytest.param(1, marks=pytest.mark.slow), 5, pytest.param(6, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", CASES)
def test_a_block_matches_its_formula_and_has_upstreams_keys(name, frames):
    torch.manual_seed(0)
    build, formula = CASES[name]
    block = build().double()
    trained = [p for p in block.parameters() if p.requires_grad]
    for parameter in trained:
        torch.nn.init.normal_(parameter, std=0.3)
    x = torch.randn(2, C, frames, 4, 7, dtype=torch.float64, requires_grad=True)
    weights = Weights(block)
    assert_same_with_gradients(block(x), formula(weights, x), [x, *trained])
    assert weights.read == set(weights)


@pytest.mark.parametrize(
    "name", ["conv_2d", "resnet_2d_narrower", "attention_2d", "up", "down", "inverse_haar_2d"]
)
def test_an_image_is_a_video_of_one_frame(name):
    block, x = CASES[name][0](), torch.randn(2, C, 4, 7)
    assert_close(block(x), block(x.unsqueeze(2)).squeeze(2))


@pytest.mark.parametrize("name", CASES)
def test_a_meta_build_gets_the_same_float32_weights_whatever_the_params_dtype(name):
    parallel = ParallelContext.single_device(params_dtype=torch.bfloat16)
    with parallel.as_current():
        torch.manual_seed(0)
        expected = CASES[name][0]().state_dict()
        with torch.device("meta"):
            block = CASES[name][0]()
    torch.manual_seed(0)
    assert_close(parallel.materialize(block).state_dict(), expected, rtol=0, atol=0)
    assert all(value.dtype == torch.float32 for value in expected.values())


def test_initial_values():
    x = torch.randn(2, 3, 5, 4, 7)
    assert_close(CausalConv3d(3, 3, (4, 1, 1), "avg")(x), average(x, 4, 1))
    assert not CausalConv3d(3, 2, 3, "zero")(x).any()
    assert not ResnetBlock3D(32, 32).conv1.conv.bias.any()
    assert ResnetBlock3D(32, 32, conv_type="WfCausalConv3d").conv1.conv.bias.any()
    assert CausalConv3d(3, 2, 3, bias=False).conv.bias is None
    assert sampling.TimeUpsampleRes2x(3, 3, mix_factor=0.5).mix_factor.tolist() == [0.5]


def test_further_options_are_honoured():
    x = torch.randn(2, C, 3, 4, 7)
    block = ResnetBlock3D(C, C, dropout=1.0, affine=False, norm_type="aelayernorm")
    assert not list(block.norm1.parameters())
    assert_close(block(x), x)
    assert not torch.allclose(block.eval()(x), x)
    up = sampling.Upsample(C, 3)
    assert_close(up(x, 3), conv2(Weights(up), "conv", nearest(x, 3), padding=1))
    smooth = linear(linear(x, 3), 4)
    assert_close(up(x, mode="bilinear"), conv2(Weights(up), "conv", smooth, padding=1))


def test_the_posterior_is_torchs_normal_distribution():
    torch.manual_seed(0)
    x, y = torch.randn(2, 2, 6, 5, 4, 7, dtype=torch.float64, requires_grad=True)
    ours, other = map(DiagonalGaussianDistribution, (x, y))
    p, q = (Normal(z[:, :3], z[:, 3:].exp().sqrt()) for z in (x, y))
    noise = torch.randn(2, 3, 5, 4, 7, dtype=x.dtype, generator=torch.Generator().manual_seed(1))
    for actual, expected in [
        (ours.kl(), kl_divergence(p, Normal(0, 1)).sum((1, 2, 3))),
        (ours.kl(other), kl_divergence(p, q).sum((1, 2, 3))),
        (ours.nll(noise), -p.log_prob(noise).sum((1, 2, 3))),
        (ours.nll(noise, [2]), -p.log_prob(noise).sum(2)),
        (ours.sample(torch.Generator().manual_seed(1)), p.mean + p.stddev * noise),
        (ours.mode(), p.mean),
    ]:
        assert_same_with_gradients(actual, expected, [x])


def test_the_posteriors_edge_cases():
    x = torch.tensor([[1.0, -99.0], [2.0, 99.0]]).view(2, 1, 1, 2)
    fixed = DiagonalGaussianDistribution(x, deterministic=True, dim=-1)
    assert fixed.logvar.flatten().tolist() == [-30, 20]
    assert fixed.sample().flatten().tolist() == [1, 2]
    assert fixed.kl().tolist() == fixed.nll(fixed.mean).tolist() == [0]


IMAGE = torch.ones(2, 3, 4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CausalConv3d(2, 3, 3, dilation=2), "does not support dilation=2"),
        (lambda: CausalConv3d(2, 3, 3, 1), "init_method=1 "),
        (lambda: CausalConv3d(2, 3, 3, "avg"), "cannot map 2 channels to 3"),
        (lambda: CausalConv3d(2, 3, (3, 3)), r"kernel_size=\(3, 3\)"),
        (lambda: CausalConv3d(2, 3, 3, padding=(1, 1, 2)), r"Pass \(0, 1, 2\)"),
        (lambda: CausalConv3d(3, 3, 1)(IMAGE), r"\[2, 3, 4, 6\].*unsqueeze"),
        (lambda: sampling.Upsample(3, 3)(IMAGE[0]), r"shape \[3, 4, 6\]"),
        (lambda: ResnetBlock2D(0, 32, 32, stride=2), "stride=2"),
        (lambda: ResnetBlock2D(0, 32, 32, norm_type="layernorm"), "norm_type='layernorm'"),
        (lambda: ResnetBlock3D(32, 32, 5), "kernel_size=5"),
        (lambda: ResnetBlock3D(32, 32, enable_vae_cp=True), "enable_vae_cp=True"),
        (lambda: ResnetBlock3D(32, 32, conv_type="Conv3d"), "conv_type='Conv3d'"),
        (lambda: Conv2dAttnBlock(32, 64), "out_channels=64"),
        (lambda: CausalConv3dAttnBlock(32, 32, 3), "kernel_size=3"),
        (lambda: sampling.TimeDownsample2x(128, 128), "look like channels"),
        (lambda: sampling.TimeDownsampleRes2x(2, 2, stride=2), "stride=2"),
        (lambda: sampling.TimeUpsampleRes2x(2, 3), "out_channels=3"),
        (lambda: wavelet.InverseHaarWaveletTransform2D()(IMAGE), "3 channels"),
        (lambda: DiagonalGaussianDistribution(IMAGE), "Dim 1 .* is odd"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
