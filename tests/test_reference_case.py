"""A video model's attention layer at full width, on 8 ranks, against a float64 golden output."""

import torch
import torch.distributed as dist

from mindspeed_mm.cli._cases import seeded_normal, seeded_weight
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.testing import DistributedTest
from tests.layer_written_out import layer_written_out

TP, CP, HIDDEN, HEADS, BATCH, TOKENS_PER_RANK = 2, 4, 2304, 24, 2, 128
PROJECTIONS = ("proj_q", "proj_k", "proj_v", "proj_out")


def shard_of(tp_rank):
    """The state dict of one tensor-parallel rank, in the shapes that Megatron would save."""
    state = {}
    for name in PROJECTIONS:
        shape = (HIDDEN, HIDDEN // TP) if name == "proj_out" else (HIDDEN // TP, HIDDEN)
        state[f"{name}.weight"] = seeded_weight(f"{tp_rank}/{name}.weight", *shape)
        state[f"{name}.bias"] = seeded_weight(f"{tp_rank}/{name}.bias", HIDDEN // TP)
    state["proj_out.bias"] = seeded_weight("proj_out.bias", HIDDEN)
    for name in ("q_norm.weight", "q_norm.bias", "k_norm.weight", "k_norm.bias"):
        state[name] = seeded_weight(name, HIDDEN // HEADS)
    return state


def tokens_of(rank):
    return seeded_normal(f"tokens of rank {rank}", TOKENS_PER_RANK, BATCH, HIDDEN)


def written_out_in_float64():
    shards = [shard_of(tp_rank) for tp_rank in range(TP)]
    weights = dict(shards[0])
    for name in weights:
        if name.startswith("proj") and name != "proj_out.bias":
            dim = 1 if name == "proj_out.weight" else 0
            weights[name] = torch.cat([shard[name] for shard in shards], dim)
    tokens = torch.cat([tokens_of(rank) for rank in range(TP * CP)])
    return layer_written_out(weights, HEADS, tokens)


class TestReferenceCase(DistributedTest):
    world_size = TP * CP

    def test_output(self, golden):
        parallel = initialize_model_parallel(
            tensor_model_parallel_size=TP,
            context_parallel_size=CP,
            sequence_parallel=True,
            context_parallel_algo="ulysses_cp_algo",
            params_dtype=torch.bfloat16,
        )
        attention = ParallelAttention(
            query_dim=HIDDEN,
            key_dim=None,
            num_attention_heads=HEADS,
            hidden_size=HIDDEN,
            proj_q_bias=True,
            proj_k_bias=True,
            proj_v_bias=True,
            proj_out_bias=True,
            use_qk_norm=True,
            norm_type="layernorm",
            fa_layout="sbh",
        ).to(parallel.device)
        attention.load_state_dict(shard_of(dist.get_rank() % TP), strict=True)

        with torch.no_grad():
            output = attention(tokens_of(dist.get_rank()).to(parallel.device, torch.bfloat16))

        assert (output.shape, output.dtype) == ((TOKENS_PER_RANK, BATCH, HIDDEN), torch.bfloat16)
        # Gathered by torch, so that no fault in our gather can undo one in the layer.
        pieces = [torch.empty_like(output) for _ in range(self.world_size)]
        dist.all_gather(pieces, output.contiguous())
        golden(torch.cat(pieces), "reference_case", reference=written_out_in_float64, sample=8192)
