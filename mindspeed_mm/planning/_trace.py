"""Run a micro-batch as one rank would, on fake tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import FakeTensorMode, fake_store
from mindspeed_mm.models import Blocks
from mindspeed_mm.parallel import ParallelContext, get_parallel_context, initialize_model_parallel
from mindspeed_mm.parallel.parameters.weights import weights_of

from ._meter import Attention, Meter
from ._storages import Block
from ._workload import Workload
from .cluster import Cluster
from .layout import Layout

_AXES = ("cp", "ulysses", "ring", "tp")


@dataclass(frozen=True)
class Parameters:
    """Counts of the parameters of one TP rank."""

    total: int
    replicated: int  # those that all TP ranks hold
    in_largest_block: int
    outside_blocks: int


@dataclass(frozen=True)
class Trace:
    """One micro-batch on one rank, at the model's full depth."""

    attention_seconds: float
    other_seconds: float
    waiting_seconds: float
    activation_bytes: int
    parameters: Parameters
    sent_bytes: Mapping[str, int] = field(default_factory=dict)
    attention: Mapping[Attention, int] = field(default_factory=dict)
    operators: int = 0  # what the trace itself cost


def trace(workload: Workload, cluster: Cluster, layout: Layout, rank: int = 0) -> Trace:
    """Trace a rank of the first replica. Only one block of each kind runs."""
    with _pretend(layout, rank, cluster) as parallel:
        # On "meta" the layers choose as on an accelerator, but autograd needs no driver.
        device = "meta" if cluster.accelerator else "cpu"
        model, repeats = workload._build_shallow(parallel, device)
        layout.apply_to(model)
        grads = [torch.empty_like(weight) for weight in model.parameters()]
        for weight, grad in zip(model.parameters(), grads, strict=True):
            weight.grad = grad  # so that gradients are no part of the activations' peak
        groups = {axis: getattr(parallel.groups, axis) for axis in _AXES}
        meter = Meter(cluster, groups, [*model.parameters(), *grads])
        blocks = _mark_blocks(model, repeats, meter)
        with meter:
            loss = workload.loss(model)
            meter.storages.count_saved()
            loss.backward()
        return Trace(
            attention_seconds=meter.seconds["attention"],
            other_seconds=meter.seconds["other"],
            waiting_seconds=meter.seconds["waiting"],
            activation_bytes=meter.storages.peak,
            parameters=_count_parameters(model, blocks),
            sent_bytes=dict(meter.sent),
            attention=meter.attention,
            operators=meter.operators,
        )


@contextmanager
def _pretend(layout: Layout, rank: int, cluster: Cluster) -> Iterator[ParallelContext]:
    """Be `rank` of one replica, and leave the process as it was."""
    if dist.is_initialized():
        raise RuntimeError(
            "The planner starts a fake process group of its own, but this process has one. "
            "Plan before initialize_model_parallel, or run `mindspeed-mm plan`."
        )
    with ExitStack() as stack:
        stack.enter_context(get_parallel_context().as_current())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch prefixes it with a rank
        dist.init_process_group(
            "fake", store=fake_store(), rank=rank, world_size=layout.tp * layout.cp
        )
        stack.callback(dist.destroy_process_group)
        parallel = initialize_model_parallel(**layout.settings(), device="cpu")
        stack.callback(parallel.destroy)
        if cluster.accelerator:  # exchanges ask their group which collectives it has
            native = {a: replace(getattr(parallel.groups, a), backend="fake ccl") for a in _AXES}
            parallel.groups = replace(parallel.groups, **native)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield parallel


class _OnTheWayBack(torch.autograd.Function):
    """Passes tensors through, and calls a function when their gradients come back."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call()
        return (None, *grads)


def _run_marked(
    meter: Meter, block: Block, call: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Call a block, and tell the meter where it begins and ends, in forward and in backward."""

    def enter() -> None:
        meter.block = block

    def leave_for_good() -> None:
        meter.block = None
        meter.storages.release(block)

    (x,) = _OnTheWayBack.apply(leave_for_good, x)
    meter.storages.hold(block)
    enter()
    result = call(x, *args, **kwargs)
    meter.block = None
    outputs = _OnTheWayBack.apply(enter, *([result] if isinstance(result, Tensor) else result))
    meter.storages.pass_on(block, (x, *args), outputs)
    return outputs[0] if isinstance(result, Tensor) else outputs


def _mark_blocks(model: nn.Module, repeats: list[int], meter: Meter) -> dict[nn.Module, Block]:
    stacks = [module for module in model.modules() if isinstance(module, Blocks)]
    modules = [module for stack in stacks for module in stack]
    blocks = dict(zip(modules, map(Block, repeats), strict=True))
    for stack in stacks:
        calls = zip(stack, stack.calls(), strict=True)
        marked: list[Any] = [partial(_run_marked, meter, blocks[m], call) for m, call in calls]
        stack.calls = marked.copy  # type: ignore[method-assign]
    return blocks


def _count_parameters(model: nn.Module, blocks: Mapping[nn.Module, Block]) -> Parameters:
    repeats = {p: block.repeats for module, block in blocks.items() for p in module.parameters()}
    counts = {w: w.parameter.numel() * repeats.get(w.parameter, 1) for w in weights_of(model)}
    sizes = [sum(p.numel() for p in module.parameters()) for module in blocks]
    return Parameters(
        total=sum(counts.values()),
        replicated=sum(count for weight, count in counts.items() if weight.shard is None),
        in_largest_block=max(sizes, default=0),
        outside_blocks=sum(n for weight, n in counts.items() if weight.parameter not in repeats),
    )
