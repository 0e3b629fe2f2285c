import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch.testing import assert_close

from mindspeed_mm.models.common.patches import PatchEmbedding, patch_grid, patchify, unpatchify


@pytest.mark.parametrize(
    ("size", "patch", "convolve"),
    [((9, 14), (2, 3), F.conv2d), ((4, 9, 10), (2, 3, 5), F.conv3d)],
)
def test_embedding_is_a_strided_convolution(size, patch, convolve):
    layer = PatchEmbedding(3, 7, patch, crop=True).double()
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(2, 3, *size).double()
    expected = convolve(x, layer.weight, layer.bias, stride=patch).flatten(2).transpose(1, 2)
    assert_close(layer(x), expected)
    assert_close(layer(patchify(x, patch, crop=True)[:, 1:4]), expected[:, 1:4])


def test_unpatchify_restores_either_feature_order():
    x, patch = torch.randn(2, 3, 4, 9, 20), (2, 3, 5)
    grid = patch_grid(x, patch)
    assert torch.equal(unpatchify(patchify(x, patch), grid, patch), x)
    last = rearrange(x, "b c (f i) (h j) (w k) -> b (f h w) (i j k c)", i=2, j=3, k=5)
    assert torch.equal(unpatchify(last, grid, patch, channels_last=True), x)


def test_wrong_shapes_are_named():
    layer = PatchEmbedding(3, 7, 2)
    with pytest.raises(ValueError, match=r"\(4, 5\) does not divide into patches of \(2, 2\)"):
        layer(torch.zeros(1, 3, 4, 5))
    with pytest.raises(ValueError, match="3 channels"):
        layer(torch.zeros(1, 4, 4, 4))
    with pytest.raises(ValueError, match="Gather a sharded sequence"):
        unpatchify(torch.zeros(1, 3, 12), (2, 2), (2, 2))
