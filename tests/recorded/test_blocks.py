"""The recordings of MindSpeed-MM's small blocks, with its sparse joint attention."""

from functools import partial

import pytest
from torch import nn

from mindspeed_mm.models.common.attention import MultiHeadSparseMMAttentionSBH
from mindspeed_mm.models.common.blocks import MLP, FinalLayer, ModulateDiT, T2IFinalLayer
from mindspeed_mm.models.common.chunkloss import ChunkLoss, calculate_lm_loss
from tests.recorded.inputs import integers, normal

X, CONDITION = normal(2, 5, 6), normal(2, 6)
SPARSE = {"sparse1d": True, "sparse_n": 2, "qk_norm": "rms_norm"}


class ChunkedHead(nn.Linear):
    def forward(self, x, labels):
        chunks = [{"shift_labels": part, "alpha": labels.numel()} for part in labels.split(2, 1)]
        return ChunkLoss.apply(x, self.weight, self.bias, calculate_lm_loss, chunks, 2)


LAYERS = {
    "chunk_loss": (partial(ChunkedHead, 6, 7), (X, integers(7, 2, 5)), {}),
    "mlp": (partial(MLP, 6, 7, 4, norm_layer=nn.LayerNorm, enable_tensor_parallel=True), X, {}),
    "modulate_dit": (partial(ModulateDiT, 6, 3, nn.SiLU, zero_initialize=False), CONDITION, {}),
    "final_layer": (partial(FinalLayer, 6, 4, 2), (X, CONDITION), {}),
    "t2i_final_layer": (partial(T2IFinalLayer, 6, 4, 2), (X, CONDITION), {}),
    "sparse_joint_attention": (
        partial(MultiHeadSparseMMAttentionSBH, 6, None, 2, 4, 5, **SPARSE),
        (normal(7, 2, 6), normal(3, 2, 5), 7, 1, 1),
        {},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_block(golden, name):
    build, inputs, options = LAYERS[name]
    golden.module(build, inputs, **options, name=name)
