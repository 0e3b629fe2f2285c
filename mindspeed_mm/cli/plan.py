"""`mindspeed-mm plan`: rank the layouts for training a model on a cluster, without the cluster.

Internal.
"""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from mindspeed_mm.planning import Cluster, Layout, Prediction, Workload, plan
from mindspeed_mm.planning.cluster import GIB

from ._families import add_import_argument, import_families
from .layout import positive_int

_NOTICE = "These figures are a prediction from a trace, not a measurement. Time the first few."


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([x×,]\d+)+", text.lower()):
        raise ArgumentTypeError(f"{text!r} is not whole numbers joined by x, such as 720x1280")
    return tuple(map(int, re.findall(r"\d+", text)))


def add_arguments(parser: ArgumentParser) -> None:
    count: dict[str, Any] = {"type": positive_int, "metavar": "N"}
    parser.add_argument("config", help="a config.json, a model's folder or a name on the hub")
    add_import_argument(parser)
    add = parser.add_argument_group("training").add_argument
    add("--tokens", "--seq-length", **count, help="of a text, with those of any image in it")
    add("--image", type=_sizes, metavar="HxW", help="in pixels")
    add("--video", type=_sizes, metavar="FRAMESxHxW", help="in pixels")
    add("--prompt-tokens", **count, help="of a diffusion model (default: 512)")
    add("--vae-stride", type=_sizes, metavar="FRAMESxPIXELS", help="of a latent (default: 4x8)")
    add("--batch", "--micro-batch-size", **count, default=1, help="samples a replica runs at once")
    add("--global-batch", **count, help="samples a step (default: a micro-batch a replica)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--architecture", help="the class to build, if not the one that the config names")

    add = parser.add_argument_group("cluster (sustained speeds, of one device)").add_argument
    add("--devices", **count, required=True)
    add("--memory", type=float, required=True, metavar="GIB")
    add(
        "--devices-per-node", **count, default=Cluster.devices_per_node, help="default: %(default)s"
    )
    for name, unit, meaning in (
        ("tflops", "TFLOP/S", "in large matmuls"),
        ("memory_bandwidth", "GB/S", "to its own memory"),
        ("node_link", "GB/S", "sent to devices of its node"),
        ("network_link", "GB/S", "sent to other nodes"),
        ("communicator_memory", "MIB", "of the collective library, for each group"),
    ):
        flag, usual = f"--{name.replace('_', '-')}", getattr(Cluster, name)
        add(flag, type=float, default=usual, metavar=unit, help=f"{meaning} (default: {usual:g})")
    add("--cpu", action="store_false", dest="accelerator", help="the devices are CPUs over gloo")

    add = parser.add_argument_group("search and output").add_argument
    add("--traces", **count, default=16, help="layouts to trace (default: %(default)s)")
    add("--ep", "--expert-model-parallel-size", **count, help="try only this size (default: all)")
    add("--top", **count, default=10, help="layouts to show (default: %(default)s)")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: Namespace) -> int:
    import_families(args)
    values = vars(args) | {"dtype": getattr(torch, args.dtype)}
    workload = Workload(**{field.name: values[field.name] for field in fields(Workload)})
    cluster = Cluster(**{field.name: values[field.name] for field in fields(Cluster)})
    ranked = plan(workload, cluster, global_batch=args.global_batch, traces=args.traces, ep=args.ep)
    ranked = ranked[: args.top]
    if args.json:
        print(json.dumps(_report(workload, cluster, ranked), indent=2))
    else:
        _show(workload, cluster, ranked)
    if not ranked[0].fits:
        raise ValueError(
            f"No layout is predicted to fit. The smallest needs {ranked[0].memory_bytes / GIB:.3g} "
            f"GiB of the usable {cluster.usable_bytes / GIB:.3g}. Use more devices or smaller "
            "samples."
        )
    return 0


def _report(workload: Workload, cluster: Cluster, ranked: Sequence[Prediction]) -> dict[str, Any]:
    return {
        "version": 1,
        "notice": _NOTICE,
        "workload": {"model": workload.model_name, "dtype": str(workload.dtype), **workload.sizes},
        "cluster": asdict(cluster),
        "flags": ranked[0].layout.flags() if ranked[0].fits else None,
        "predictions": [
            asdict(p) | {"samples_per_second": p.samples_per_second, "flags": p.layout.flags()}
            for p in ranked
        ],
    }


def _show(workload: Workload, cluster: Cluster, ranked: Sequence[Prediction]) -> None:
    print(
        f"{workload.model_name} on {cluster.devices} device(s) of {cluster.memory:g} GiB, "
        f"of which a layout may use {cluster.usable_bytes / GIB:.3g}"
    )
    print(
        f"Assumed: {cluster.tflops:g} TFLOP/s, {cluster.devices_per_node} devices a node, "
        f"{cluster.node_link:g} GB/s inside a node and {cluster.network_link:g} between nodes"
    )
    with_ep = any(p.layout.ep > 1 for p in ranked)
    table = Table(
        "TP", "CP", "DP", *["EP"] * with_ep, "FSDP", "recompute", box=None, pad_edge=False
    )
    for heading in ("step s", "samples/s", "waits", "GiB"):
        table.add_column(heading, justify="right")
    for p in ranked:
        table.add_row(
            *_describe(p.layout, with_ep),
            f"{p.step_seconds:.4g}",
            f"{p.samples_per_second:.4g}",
            f"{p.waiting_seconds / p.step_seconds:.0%}",
            f"{p.memory_bytes / GIB:.1f}" + ("" if p.fits else " (over)"),
        )
    Console().print(table)
    print(_NOTICE)
    if ranked[0].fits:
        print(f"Flags of the best: {' '.join(ranked[0].layout.flags())}")


def _describe(layout: Layout, with_ep: bool) -> list[str]:
    parts = {"Ulysses": layout.ulysses, "ring": layout.ring}
    cp = " x ".join(f"{size} {name}" for name, size in parts.items() if size > 1) or "1"
    extras = {"tiles": layout.tile_tokens, "heads": layout.recompute_head_groups}
    recompute = ", ".join([layout.recompute, *(name for name, on in extras.items() if on)])
    sizes = [str(layout.tp), cp, str(layout.dp), *[str(layout.ep)] * with_ep]
    return [*sizes, "yes" if layout.fsdp else "no", recompute]
