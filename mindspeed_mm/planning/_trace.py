"""Run a micro-batch as one rank would, on fake tensors."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import FakeTensorMode, fake_store
from mindspeed_mm.models import Blocks
from mindspeed_mm.models.common.moe import GroupedExperts, Router
from mindspeed_mm.parallel import ParallelContext, get_parallel_context, initialize_model_parallel
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.parameters.weights import Weight, weights_of

from ._grouped import fused_grouped_matmuls
from ._meter import Attention, Meter
from ._storages import Block
from ._workload import Workload
from .cluster import Cluster
from .layout import Layout, tied_ranks

# A router's loss goes over the stage. Of axes with the same ranks, the last gives the name.
_AXES = ("stage", "dp_cp", "dp", "cp", "ulysses", "ring", "tp", "ep")


@dataclass(frozen=True)
class Parameters:
    """Counts of the parameters of one rank, before FSDP."""

    total: int = 0
    replicated: int = 0  # those that all TP ranks hold
    in_largest_block: int = 0
    outside_blocks: int = 0

    def __sub__(self, part: Parameters) -> Parameters:
        return Parameters(*(count - vars(part)[name] for name, count in vars(self).items()))

    def __add__(self, other: Parameters) -> Parameters:
        return Parameters(*(count + vars(other)[name] for name, count in vars(self).items()))

    def share(self, held: int, of: int) -> Parameters:
        return Parameters(*(count * held // of for count in vars(self).values()))


class Mixture(NamedTuple):
    """The shape of a router's call."""

    experts: int
    top_k: int
    token_bytes: int  # of all its tokens


@dataclass(frozen=True)
class Trace:
    """One micro-batch on one rank, at the model's full depth."""

    attention_seconds: float
    other_seconds: float
    waiting_seconds: float
    activation_bytes: int
    parameters: Parameters
    experts: Parameters = field(default_factory=Parameters)  # a part of `parameters`
    sent_bytes: Mapping[str, int] = field(default_factory=dict)
    attention: Mapping[Attention, int] = field(default_factory=dict)
    mixtures: Mapping[Mixture, int] = field(default_factory=dict)
    operators: int = 0  # what the trace itself cost


def trace(workload: Workload, cluster: Cluster, layout: Layout, rank: int = 0) -> Trace:
    """Trace one of the first `tied_ranks`. Only one block of each kind runs."""
    with _pretend(layout, rank, cluster) as parallel:
        # On "meta" the layers choose as on an accelerator, but autograd needs no driver.
        device = "meta" if cluster.accelerator else "cpu"
        model, repeats = workload._build_shallow(parallel, device)
        if layout.ep > 1 and not any(isinstance(x, GroupedExperts) for x in model.modules()):
            raise ValueError(
                f"{workload.model_name} has no experts to shard. Leave out ep={layout.ep}."
            )
        layout.apply_to(model)
        grads = [torch.empty_like(weight) for weight in model.parameters()]
        for weight, grad in zip(model.parameters(), grads, strict=True):
            weight.grad = grad  # so that gradients are no part of the activations' peak
        groups = {axis: getattr(parallel.groups, axis) for axis in _AXES}
        meter = Meter(cluster, groups, [*model.parameters(), *grads])
        blocks = _mark_blocks(model, repeats, meter)
        mixtures = _note_mixtures(model, blocks)
        with meter, fused_grouped_matmuls(meter):
            loss = workload.loss(model)
            meter.storages.count_saved()
            loss.backward()
        parameters, experts = _count_parameters(model, blocks)
        return Trace(
            attention_seconds=meter.seconds["attention"],
            other_seconds=meter.seconds["other"],
            waiting_seconds=meter.seconds["waiting"],
            activation_bytes=meter.storages.peak,
            parameters=parameters,
            experts=experts,
            sent_bytes=dict(meter.sent),
            attention=meter.attention,
            mixtures=mixtures,
            operators=meter.operators,
        )


@contextmanager
def _pretend(layout: Layout, rank: int, cluster: Cluster) -> Iterator[ParallelContext]:
    """Be `rank` of as few replicas as the layout allows, and leave the process as it was."""
    if dist.is_initialized():
        raise RuntimeError(
            "The planner starts a fake process group of its own, but this process has one. "
            "Plan before initialize_model_parallel, or run `mindspeed-mm plan`."
        )
    with ExitStack() as stack:
        stack.enter_context(get_parallel_context().as_current())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch prefixes it with a rank
        dist.init_process_group(
            "fake", store=fake_store(), rank=rank, world_size=tied_ranks(layout)
        )
        stack.callback(dist.destroy_process_group)
        parallel = initialize_model_parallel(**layout.settings(), device="cpu")
        stack.callback(parallel.destroy)
        if layout.ep > 1:  # a group of its own, by which the meter tells a dispatch from the rest
            own = Group.of(dist.new_group(list(parallel.groups.ep.ranks)))
            parallel.groups = replace(parallel.groups, ep=own)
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


def _note_mixtures(model: nn.Module, blocks: Mapping[nn.Module, Block]) -> Counter[Mixture]:
    """Return a count of the routers' calls, which the next pass fills."""
    repeats = {inner: block.repeats for outer, block in blocks.items() for inner in outer.modules()}
    calls: Counter[Mixture] = Counter()

    def note(router: Router, args: tuple[Tensor, ...]) -> None:
        calls[Mixture(router.num_experts, router.top_k, args[0].nbytes)] += repeats.get(router, 1)

    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_pre_hook(note)
    return calls


def _count_parameters(
    model: nn.Module, blocks: Mapping[nn.Module, Block]
) -> tuple[Parameters, Parameters]:
    """Count all of them, and those of experts."""
    repeats = {p: block.repeats for module, block in blocks.items() for p in module.parameters()}
    sizes = {module: sum(p.numel() for p in module.parameters()) for module in blocks}
    largest = set(max(sizes, key=sizes.__getitem__, default=nn.Module()).parameters())

    def count(weights: list[Weight]) -> Parameters:
        counts = {w: w.parameter.numel() * repeats.get(w.parameter, 1) for w in weights}
        return Parameters(
            total=sum(counts.values()),
            replicated=sum(n for weight, n in counts.items() if weight.shard is None),
            in_largest_block=sum(w.parameter.numel() for w in weights if w.parameter in largest),
            outside_blocks=sum(n for w, n in counts.items() if w.parameter not in repeats),
        )

    weights = weights_of(model)
    experts = [w for w in weights if isinstance(w.owners[0][0], GroupedExperts)]
    return count(weights), count(experts)
