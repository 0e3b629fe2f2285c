"""The ways in which MindSpeed-MM's models use context parallelism."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.compat import mapping, mpu
from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.testing import assert_matches_one_device
from tests.recorded.inputs import normal


class OwnUlysses(nn.Module):
    """It exchanges heads itself and asks `mpu` in each call, as HunyuanVideo does."""

    def __init__(self, recompute):
        super().__init__()
        self.proj, self.recompute = nn.Linear(4, 4), recompute

    def forward(self, x):
        return checkpoint(self.mix, x, use_reentrant=False) if self.recompute else self.mix(x)

    def mix(self, x):
        group, length = mpu.get_context_parallel_group(), x.shape[1]
        sizes = mapping.cal_split_sizes(length, mpu.get_context_parallel_world_size())
        chunk = self.proj(mapping.split_forward_gather_backward(x, group, 1, sizes))
        heads = mapping.all_to_all(chunk, group, gather_size=length)
        chunk = mapping.all_to_all(heads.softmax(1), group, scatter_dim=1, gather_dim=2)
        return mapping.gather_forward_split_backward(chunk, group, 1, sizes)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_defaults_of_mapping_give_one_devices_gradients(recompute):
    x = normal(2, 7, 5, 4)
    assert_matches_one_device(lambda: OwnUlysses(recompute), x, dtype=torch.float64, cp=3)


class ReadsPrompt(nn.Module):
    """Its mask has only this rank's rows, as StepVideo's does."""

    def __init__(self, by_stages):
        super().__init__()
        options = {"attention_type": AttnType.cross_attn, "split_kv_in_forward": False}
        self.attention, self.by_stages = ParallelAttention(12, 6, 3, 12, **options), by_stages

    def forward(self, x, prompt, mask):
        if not self.by_stages:
            return self.attention(x, prompt, mask)
        heads = self.attention.function_before_core_attention(x, prompt)
        attended = self.attention.core_attention_flash(*heads, mask)
        return self.attention.function_after_core_attention(attended)


@pytest.mark.parametrize("by_stages", [False, True])
def test_a_mask_may_have_only_the_rows_of_the_chunk(by_stages):
    assert_matches_one_device(
        lambda: ReadsPrompt(by_stages),
        (normal(8, 2, 12), normal(5, 2, 6), normal(2, 8, 5) > 0.5),
        {0: 0, 2: (1, "cp")},
        dtype=torch.float64,
        tp=2,
        cp=2,
        sequence_parallel=False,
    )
