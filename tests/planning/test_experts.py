"""Plans for mixtures of experts."""

import json
from dataclasses import replace

import pytest
import torch

from mindspeed_mm.backends.registry import BACKENDS
from mindspeed_mm.cli import main
from mindspeed_mm.models import from_config
from mindspeed_mm.parallel.exchanges.traffic import metering
from mindspeed_mm.parallel.parameters.pieces import local_piece
from mindspeed_mm.planning import Cluster, Layout, Workload, plan, predict
from mindspeed_mm.planning._trace import trace
from mindspeed_mm.planning.layout import count_communicators
from mindspeed_mm.testing import run_ranks
from tests.planning.workloads import DECODER

TINY = DECODER | {
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "moe_intermediate_size": 24,
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
}
WIDTH, INNER, LAYERS, EXPERTS, TOP_K = 2048, 768, 48, 128, 8
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": WIDTH,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
IN_EXPERTS = LAYERS * EXPERTS * 3 * WIDTH * INNER
IN_ALL = 30_532_122_624
LARGE = Workload(QWEN3_30B, tokens=4096)


def cluster_for(layout, **hardware):
    return Cluster(devices=layout.ranks, memory=80, **hardware)


def predicted(workload, layout, **hardware):
    return predict(workload, cluster_for(layout, **hardware), layout)


def real_step(parallel, config, layout, tokens):
    """Return the bytes of activations that this rank sends, and its parameters around FSDP."""
    model = from_config(config | {"initializer_range": 0.002})  # so that the load is even
    layout.apply_to(model)
    ids = torch.randint(101, (parallel.dp_size, 1, tokens))[parallel.dp_rank]
    with metering() as traffic:
        model(ids, labels=ids).loss.backward()
    model.zero_grad()
    held = sum(p.numel() for p in model.parameters())
    owned = sum(local_piece(p).numel() for p in parallel.fully_shard(model).parameters())
    return traffic.sent_bytes, held, owned


@pytest.mark.parametrize(
    ("layout", "top_k", "tolerance"),
    [
        (Layout(dp=2, ep=2), 7, 1e-3),  # every token visits every rank
        pytest.param(Layout(cp=2, dp=2, ep=4), 7, 1e-3, marks=pytest.mark.slow),
        pytest.param(Layout(dp=4, ep=2), 2, 0.05, marks=pytest.mark.slow),
        pytest.param(Layout(tp=2, dp=2, ep=4), 3, 0.05, marks=pytest.mark.slow),
        pytest.param(Layout(tp=2, cp=2, ep=2, recompute="full"), 7, 1e-3, marks=pytest.mark.slow),
        pytest.param(Layout(tp=2, dp=2), 2, 1e-3, marks=pytest.mark.slow),
    ],
)
def test_bytes_and_parameters_are_those_of_a_real_run(layout, top_k, tolerance):
    config, tokens = TINY | {"num_experts_per_tok": top_k}, 300
    sizes = {"tp": layout.tp, "cp": layout.cp, "dp": layout.dp, "ep": layout.ep}
    sent, held, owned = zip(*run_ranks(real_step, config, layout, tokens, **sizes), strict=True)
    workload = Workload(config, tokens=tokens, dtype=torch.float32)
    cluster = cluster_for(layout, accelerator=False)
    steps = [predict(workload, cluster, layout, rank=rank) for rank in range(layout.ranks)]
    expected = [sum(p.sent_bytes.values()) - p.sent_bytes["weights"] for p in steps]
    assert sum(expected) == pytest.approx(sum(sent), rel=tolerance)
    assert [step.state_bytes for step in steps] == [16 * count for count in held]

    layout = replace(layout, fsdp=True)
    counts = trace(workload, cluster, layout).parameters
    copies = counts.outside_blocks + 2 * counts.in_largest_block
    copies += 2 * max(counts.outside_blocks, counts.in_largest_block)
    state = predict(workload, cluster, layout).state_bytes
    assert state - 4 * copies == pytest.approx(16 * owned[0], rel=0.01)


def test_the_closed_forms_of_a_large_model():
    layout = Layout(dp=32, ep=8)
    plain, sharded = (predicted(LARGE, replace(layout, fsdp=fsdp)) for fsdp in (False, True))
    dense, held = IN_ALL - IN_EXPERTS, IN_EXPERTS // 8
    assert plain.state_bytes == 18 * (dense + held)
    assert plain.sent_bytes["weights"] == pytest.approx(8 * (dense * 31 / 32 + held * 3 / 4))
    assert 0 < sharded.state_bytes - 16 * IN_ALL / 32 < 6e9  # the gathered copies
    assert sharded.sent_bytes["weights"] == pytest.approx(plain.sent_bytes["weights"], rel=0.04)
    misses = torch.prod(1 - (EXPERTS / 8) / (EXPERTS - torch.arange(TOP_K))).item()
    one_way = 4096 * 7 * (1 - misses) * (2 * WIDTH)
    assert plain.sent_bytes["ep"] == pytest.approx(LAYERS * 4 * one_way, rel=0.02)


@pytest.mark.slow
def test_only_the_picked_experts_cost_arithmetic_and_one_kernel_serves_all():
    usual, cluster = BACKENDS["meta"], Cluster(devices=1, memory=80, tflops=1.0)
    few = replace(LARGE, config=QWEN3_30B | {"num_experts": 16, "num_experts_per_tok": 2})
    small, large = (trace(workload, cluster, Layout()) for workload in (few, LARGE))
    in_products = LAYERS * WIDTH * (3 * INNER * (TOP_K - 2) + EXPERTS - 16)
    more = large.other_seconds - small.other_seconds
    assert more == pytest.approx(6 * in_products * 4096 / 1e12, rel=0.02)
    assert large.operators == small.operators
    assert BACKENDS["meta"] is usual


def test_the_host_waits_once_for_each_call_of_a_mixture(monkeypatch):
    workload, layout = Workload(TINY, tokens=3), Layout(dp=7, ep=7, recompute="full")
    monkeypatch.setattr("mindspeed_mm.planning.cluster._HOST_WAIT_SECONDS", 1.0)
    assert predicted(workload, layout).waiting_seconds == pytest.approx(2 * 3, rel=0.01)


@pytest.mark.parametrize(
    ("layout", "count"),
    [
        (Layout(dp=8, ep=8), 1),
        (Layout(dp=8, ep=8, fsdp=True), 2),
        (Layout(dp=8, ep=4), 3),
        (Layout(tp=2, dp=4, ep=2), 3),  # EP shares with TP, and the experts' copies with DP
    ],
)
def test_groups_of_the_same_ranks_share_a_communicator(layout, count):
    assert count_communicators(layout) == count


def test_ep_needs_experts_and_ranks():
    with pytest.raises(ValueError, match="ep=4 must divide the 6 rank"):
        Layout(tp=2, dp=3, ep=4)
    dense = Workload(DECODER | {"model_type": "llama"}, tokens=8)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        plan(dense, Cluster(devices=2, memory=1), ep=2)


@pytest.mark.slow
def test_the_command_shards_the_experts_of_a_large_model(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    flags = "--tokens 4096 --devices 16 --memory 80 --global-batch 16 --traces 2"
    assert main(["plan", str(config), *flags.split()]) == 0
    out = capsys.readouterr().out
    assert " EP " in out and " --ep " in out
    assert main(["plan", str(config), *flags.split(), "--ep", "2", "--json"]) == 0
    assert {p["layout"]["ep"] for p in json.loads(capsys.readouterr().out)["predictions"]} == {2}


@pytest.mark.slow
def test_pruning_keeps_the_best_degree():
    cluster = Cluster(devices=32, memory=80)
    every = [
        predict(LARGE, cluster, Layout(dp=32, ep=ep, fsdp=True, recompute=recompute))
        for ep in (1, 2, 4, 8, 16, 32)
        for recompute in ("none", "keep-attention")
    ]
    best = plan(LARGE, cluster, global_batch=32, traces=8)[0]
    assert best.step_seconds <= 1.02 * min(p.step_seconds for p in every if p.fits)
