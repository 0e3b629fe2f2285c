"""A video model's attention layer at full width, on 8 ranks, against a float64 golden output."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.cli._acceptance.attention_cases import seeded_weight
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.parallel import Schedule, initialize_model_parallel
from mindspeed_mm.testing import DistributedTest
from mindspeed_mm.testing.comparing.seeded import seeded_normal
from tests.devices import slow_on_a_cpu
from tests.dry_run import counting, run_dry
from tests.layer_written_out import layer_written_out

TP, CP, HIDDEN, HEADS, BATCH, TOKENS_PER_RANK = 2, 4, 2304, 24, 2, 128
PROJECTIONS = ("proj_q", "proj_k", "proj_v", "proj_out")
CHECKED_WEIGHTS = (*(f"{name}.weight" for name in PROJECTIONS), "proj_v.bias", "q_norm.weight")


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


def upstream_of(rank):
    return seeded_normal(f"upstream of rank {rank}", TOKENS_PER_RANK, BATCH, HIDDEN)


def whole_weights_and_tokens():
    shards = [shard_of(tp_rank) for tp_rank in range(TP)]
    weights = dict(shards[0])
    for name in weights:
        if name.startswith("proj") and name != "proj_out.bias":
            dim = 1 if name == "proj_out.weight" else 0
            weights[name] = torch.cat([shard[name] for shard in shards], dim)
    return weights, torch.cat([tokens_of(rank) for rank in range(TP * CP)])


def written_out_in_float64():
    weights, tokens = whole_weights_and_tokens()
    return layer_written_out(weights, HEADS, tokens)


def gradients_written_out_in_float64():
    weights, tokens = whole_weights_and_tokens()
    leaves = {"tokens": tokens} | {name: weights[name] for name in CHECKED_WEIGHTS}
    with torch.enable_grad():
        for leaf in leaves.values():
            leaf.requires_grad_()
        upstream = torch.cat([upstream_of(rank) for rank in range(TP * CP)])
        layer_written_out(weights, HEADS, tokens).backward(upstream)
    return {name: leaf.grad for name, leaf in leaves.items()}


def build(parallel):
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
    return attention, tokens_of(dist.get_rank()).to(parallel.device, torch.bfloat16)


def initialize(**settings):
    return initialize_model_parallel(
        tensor_model_parallel_size=TP,
        context_parallel_size=CP,
        sequence_parallel=True,
        context_parallel_algo="ulysses_cp_algo",
        params_dtype=torch.bfloat16,
        **settings,
    )


def gathered(x):
    """Gathered by torch, so that no fault in our gather can undo one in the layer."""
    pieces = [torch.empty_like(x) for _ in range(TP * CP)]
    dist.all_gather(pieces, x.contiguous())
    return torch.cat(pieces)


@pytest.mark.device
class TestReferenceCase(DistributedTest):
    world_size = TP * CP

    def test_output(self, golden):
        attention, tokens = build(initialize())
        with torch.no_grad():
            output = attention(tokens)

        assert (output.shape, output.dtype) == ((TOKENS_PER_RANK, BATCH, HIDDEN), torch.bfloat16)
        golden(gathered(output), "reference_case", reference=written_out_in_float64, sample=8192)

    @slow_on_a_cpu
    def test_output_and_gradients_with_overlap(self, golden):
        parallel = initialize(schedule=Schedule(overlap=True))
        attention, tokens = build(parallel)
        output = attention(tokens.requires_grad_())
        output.backward(upstream_of(dist.get_rank()).to(output))
        parallel.reduce_gradients(attention)

        output = gathered(output.detach())
        golden(output, "reference_case", reference=written_out_in_float64, sample=8192)
        # The ranks' losses are averaged, where the formula adds them.
        weights = full_gradients(attention)
        gradients = {"tokens": gathered(tokens.grad)}
        gradients |= {name: weights[name] * self.world_size for name in CHECKED_WEIGHTS}
        golden(gradients, "gradients", reference=gradients_written_out_in_float64, sample=2048)


def test_it_runs_through_on_the_npu_dry_run():
    def step(parallel):
        attention, tokens = build(parallel)
        partition = parallel.partition(TP * CP * TOKENS_PER_RANK)
        for _ in range(2):
            with counting() as counts:
                output = attention(tokens.requires_grad_(), partition=partition)
                output.backward(torch.empty_like(output))
        parallel.reduce_gradients(attention)
        return counts

    settings = {"params_dtype": torch.bfloat16, "schedule": Schedule(overlap=True)}
    for counts in run_dry(step, tp=TP, cp=CP, **settings):
        sent = {"HcclAllGather": 4, "HcclReduceScatter": 4, "HcclAlltoAll": 16}
        assert Counter(counts.collectives) == sent
        assert counts.kernels.count("aclnnFlashAttentionScoreGrad") == 2
        assert counts.fallbacks == counts.device_waits == counts.host_messages == []
