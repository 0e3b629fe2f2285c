"""Recordings of the VAE blocks, which need no ranks."""

from functools import partial

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common import updownsample as sampling
from mindspeed_mm.models.common import wavelet
from mindspeed_mm.models.common.activations import Sigmoid
from mindspeed_mm.models.common.attention import CausalConv3dAttnBlock, Conv2dAttnBlock
from mindspeed_mm.models.common.conv import CausalConv3d, Conv2d
from mindspeed_mm.models.common.distrib import DiagonalGaussianDistribution
from mindspeed_mm.models.common.resnet_block import ResnetBlock2D, ResnetBlock3D
from tests.recorded.inputs import normal

VIDEO, WIDE = normal(1, 2, 3, 4, 6), normal(1, 8, 3, 2, 4)


class Posterior(nn.Module):
    def forward(self, x):
        posterior = DiagonalGaussianDistribution(x)
        return posterior.mode(), posterior.kl(), posterior.nll(posterior.std)


ON_VIDEO = {
    "sigmoid": Sigmoid,
    "posterior": Posterior,
    "conv_2d": partial(Conv2d, 2, 3),
    "causal_conv_3d": partial(CausalConv3d, 2, 3, 3, padding=1),
    "resnet_2d": partial(ResnetBlock2D, 0.0, 2, 4, num_groups=2),
    "upsample": partial(sampling.Upsample, 2, 1),
    "downsample": partial(sampling.Downsample, 2, 3),
    "spatial_upsample": partial(sampling.SpatialUpsample2x, 2, 1),
    "spatial_downsample": partial(sampling.SpatialDownsample2x, 2, 3),
    "time_upsample": sampling.TimeUpsample2x,
    "time_downsample": sampling.TimeDownsample2x,
    "time_upsample_res": partial(sampling.TimeUpsampleRes2x, 2, 2),
    "time_downsample_res": partial(sampling.TimeDownsampleRes2x, 2, 2),
    "upsample_3d": partial(sampling.Spatial2xTime2x3DUpsample, 2, 1),
    "downsample_3d": partial(sampling.Spatial2xTime2x3DDownsample, 2, 3),
    "haar_2d": wavelet.HaarWaveletTransform2D,
    "haar_3d": wavelet.HaarWaveletTransform3D,
}
ON_WIDE = {
    "resnet_3d": partial(ResnetBlock3D, 8, 3, norm_type="aelayernorm"),
    "attention_2d": partial(Conv2dAttnBlock, 8, 8, num_groups=2),
    "attention_3d": partial(CausalConv3dAttnBlock, 8, 8, num_groups=2),
    "inverse_haar_2d": wavelet.InverseHaarWaveletTransform2D,
    "inverse_haar_3d": wavelet.InverseHaarWaveletTransform3D,
}
LAYERS = {
    name: (build, x, {})
    for builds, x in ((ON_VIDEO, VIDEO), (ON_WIDE, WIDE))
    for name, build in builds.items()
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", LAYERS)
def test_vae_block(golden, name, dtype):
    build, x, _ = LAYERS[name]
    golden.module(build, x, name=name, dtype=dtype)
