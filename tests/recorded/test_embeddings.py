"""The recordings of the ported embeddings."""

from functools import partial

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common import embeddings as e
from mindspeed_mm.models.common.embeddings import patch_embeddings, pos_embeddings
from tests.recorded.inputs import normal

VIDEO, TEXT, HEADS = normal(2, 3, 2, 4, 6), normal(2, 4, 5), normal(6, 2, 1, 48)
TIMES, FORCED = torch.tensor([17, 937]), torch.tensor([0, 1])


class Calling(nn.Module):
    """Makes a module of `use(layer, x)`, for layers whose arguments are not tensors."""

    def __init__(self, use, cls, *args):
        super().__init__()
        self.use, self.layer = use, cls(*args)

    def forward(self, x):
        return self.use(self.layer, x)


def with_grid(rope, x):
    return rope.apply_rotary_pos_emb(x, rope(2, 1, 2, 3, x.device, dtype=x.dtype))


def with_text(rope, x):
    return rope.apply_rotary_pos_emb(x, rope(1, 2, 2))


def with_positions(rope, x):
    positions = e.PositionGetter3D(1, 2, 3, atten_layout="SBH")(2, 1, 2, 3, x.device)
    return e.apply_rotary_emb(x, rope(48, positions, x.device, x.dtype))


def calling(use, x, cls, *args):
    return partial(Calling, use, cls, *args), x, {}


def first_output(layer, x):
    return layer(x, None)[0]


LAYERS = {
    "patch_embed_2d": (partial(e.PatchEmbed2D, 2, 3, 5), VIDEO, {}),
    "patch_embed_3d": (partial(e.PatchEmbed3D, (2, 3, 4), 3, 5, nn.LayerNorm), VIDEO, {}),
    "patch_embed_sincos": (
        partial(e.PatchEmbed2D_3DsincosPE, 2, 2, in_channels=2, embed_dim=16),
        VIDEO,
        {},
    ),
    "video_patch_2d": calling(first_output, VIDEO, patch_embeddings.VideoPatch2D, 3, 5, 2),
    "video_patch_3d": calling(first_output, VIDEO, patch_embeddings.VideoPatch3D, 3, 5, (2, 2, 3)),
    "video_patch_embed": (partial(e.VideoPatchEmbed2D, 3, 8, 8, 1, 2, 3, 8), (VIDEO, 1), {}),
    "position_2d": calling(lambda m, x: x * m(x, 2, 3), normal(6, 8), e.PositionEmbedding2D, 8),
    "position_table": calling(
        lambda m, x: x * m(FORCED), normal(2, 8), pos_embeddings.PositionEmbedding, 2, 8
    ),
    "rope_sora": calling(with_grid, HEADS, pos_embeddings.RoPE3DSORA, 48, 50, (1, 2, 3)),
    "rope_stepvideo": calling(with_grid, HEADS, pos_embeddings.RoPE3DStepVideo, [24, 16, 8]),
    "rope_cogvideox": calling(
        with_text, HEADS, pos_embeddings.Rotary3DPositionEmbedding, 2, 2, 1, 4, 48, 2
    ),
    "rope_3d": calling(with_positions, HEADS, e.RoPE3D),
    "time_step_embedding": (partial(e.TimeStepEmbedding, 6, 5), TIMES, {}),
    "timestep_embedder": (partial(e.TimestepEmbedder, 5, 6), TIMES, {}),
    "size_embedder": (partial(e.SizeEmbedder, 5, 6), (TIMES, 4), {}),
    "label_embedder": (partial(e.LabelEmbedder, 3, 5, 0.1), (FORCED, False, FORCED), {}),
    "caption_embedder": (
        partial(e.CaptionEmbedder, 5, 6, 0.1, token_num=4),
        (TEXT[:, None], False),
        {},
    ),
    "text_projection": (partial(e.TextProjection, 5, 6, nn.SiLU), TEXT, {}),
    "time_and_text": (
        partial(e.CombinedTimestepTextProjEmbeddings, 6, 7, 5),
        (TIMES, TEXT[:, 0]),
        {},
    ),
    "token_refiner": (
        partial(e.SingleTokenRefiner, 5, 8, 6, 2, 1, 1.5),
        (TEXT, TIMES, torch.arange(4) < torch.tensor([[4], [2]])),
        {},
    ),
}
NARROW = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.bfloat16, torch.float16)]


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_embedding(golden, name, dtype):
    build, inputs, options = LAYERS[name]
    golden.module(build, inputs, **options, name=name, dtype=dtype)
