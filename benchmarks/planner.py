"""Hold the planner's predictions beside real training steps on 2 to 8 CPU ranks.

    python benchmarks/planner.py [--json results.json]

The real figures owe nothing to the planner's trace. Bytes are those that all ranks together put on
the loopback link of a network namespace of the benchmark's own, headers included. Memory is the
peak of the C heap on the rank that needs most, beyond the weights and their gradients.
"""

import argparse
import json
from pathlib import Path

import _link
import torch
import torch.distributed as dist
from _allocator import peak_bytes
from rich.console import Console
from rich.table import Table

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.launcher import launch
from mindspeed_mm.models import from_config
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.planning import Cluster, Layout, Workload, predict

TARGETS = {"bytes": 0.05, "memory": 0.15}
HEADS = {"num_attention_heads": 8}
DIT = HEADS | {"attention_head_dim": 32, "num_layers": 3}
ENCODER = HEADS | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
WAN = DIT | {"_class_name": "WanTransformer3DModel", "ffn_dim": 768, "text_dim": 64}
FLUX = DIT | {"_class_name": "FluxTransformer2DModel", "num_layers": 2, "num_single_layers": 3}
FLUX |= {"axes_dims_rope": [8, 12, 12], "joint_attention_dim": 64}
LLAMA = ENCODER | {"model_type": "llama", "num_key_value_heads": 4, "vocab_size": 2000}

WORKLOADS = {
    "Wan": Workload(WAN, video=(17, 240, 240), prompt_tokens=32, dtype=torch.float32),
    "Flux": Workload(FLUX, image=(512, 512), prompt_tokens=77, dtype=torch.float32),
    "Llama": Workload(LLAMA, tokens=1501, dtype=torch.float32),
    "ViT": Workload(ENCODER | {"model_type": "vit"}, batch=4, dtype=torch.float32),
}
FRUGAL = {"tile_tokens": 256, "recompute_head_groups": True, "keep_gathered_input": False}
CASES = [
    ("Wan", Layout(tp=2)),
    ("Llama", Layout(cp=2, recompute="keep-attention")),
    ("ViT", Layout(dp=2, fsdp=True, accumulate=2)),
    ("Flux", Layout(cp=3, ring=3)),
    ("Llama", Layout(cp=4, ring=4, recompute="full")),
    ("Llama", Layout(tp=2, cp=2, recompute="full", **FRUGAL)),
    ("Flux", Layout(tp=2, dp=2, recompute="keep-attention")),
    ("Wan", Layout(tp=2, cp=4, ring=2, fsdp=True, recompute="full")),
]


def measure(workload, layout):
    """Return the bytes of a real step, and the peak of its activations."""
    parallel = initialize_model_parallel(**layout.settings(), device="cpu")
    model = from_config(workload.config, workload.dtype)
    layout.apply_to(model)
    # Before FSDP, whose gathered weights the planner counts apart.
    peaks = [None] * dist.get_world_size()
    peak = peak_bytes(lambda: workload.loss(model).backward(), parallel.device)
    dist.all_gather_object(peaks, peak)
    model.zero_grad()
    if layout.fsdp:
        parallel.fully_shard(model)
    dist.barrier()
    before = _link.bytes_sent()
    dist.barrier()
    for _ in range(layout.accumulate):
        workload.loss(model).backward()
    parallel.reduce_gradients(model)
    dist.barrier()
    return {"bytes": _link.bytes_sent() - before, "memory": max(peaks)}


def compare(name, layout):
    workload, ranks = WORKLOADS[name], layout.tp * layout.cp * layout.dp
    cluster = Cluster(devices=ranks, memory=1, accelerator=False)
    by_rank = [predict(workload, cluster, layout, rank=r) for r in range(layout.tp * layout.cp)]
    predicted = {
        "bytes": layout.dp * sum(sum(p.sent_bytes.values()) for p in by_rank),
        "memory": by_rank[0].activation_bytes,
    }
    real = launch(measure, workload, layout, world_size=ranks)
    row = {"model": name, "flags": " ".join(layout.flags())}
    for figure in TARGETS:
        row |= {figure: real[figure], f"{figure} ratio": round(predicted[figure] / real[figure], 3)}
    print(*row.values(), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    _link.enter_own_network()

    rows = [compare(name, layout) for name, layout in CASES if name in (args.model or WORKLOADS)]
    table = Table(*rows[0], title="Real steps, and the prediction's ratio to them")
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console().print(table)
    for figure, target in TARGETS.items():
        worst = max(abs(row[f"{figure} ratio"] - 1) for row in rows)
        verdict = "met" if worst <= target else "MISSED"
        print(f"{figure}: at most {worst:.1%} off. Target of {target:.0%} {verdict}.")
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "rows": rows}))


if __name__ == "__main__":
    with one_line_errors("planner"):
        main()
