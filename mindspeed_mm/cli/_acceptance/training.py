"""Check a training step in each of the ways that a run can take it."""

import torch
from torch import nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.parallel.parameters.weights import is_fully_sharded
from mindspeed_mm.testing.comparing.tensors import Difference, compare

from .check import Findings, NotApplicable, complain_unless
from .comparison import LIMITS, compare_step
from .job import Job
from .networks import HEAD_GROUPS, Expected, LanguageModel, Network, Tensors
from .traces import collectives_to_overlap, missing_overlap, tracing

OVERLAP = Schedule(overlap=True, head_groups=HEAD_GROUPS)


def step(parallel: ParallelContext, network: Network, module: nn.Module) -> Tensors:
    loss, outputs = network.forward(module, parallel)
    loss.backward()
    parallel.reduce_gradients(module)
    return outputs


def plain(job: Job, dtype: torch.dtype) -> Findings:
    parallel = job.context(Schedule(overlap=False))
    network = LanguageModel.fitting(parallel, even=False)
    model = network.build(parallel, dtype)
    outputs = step(parallel, network, model)
    return compare_step(parallel, model, outputs, network.expected(parallel))


def overlapped(kind: type[Network], job: Job, dtype: torch.dtype, *, even: bool) -> Findings:
    """Overlap whatever the layout sends, and check that it happened."""
    parallel = job.context(OVERLAP)
    network = kind.fitting(parallel, even=even)
    module = network.build(parallel, dtype)
    with tracing() as forward:
        loss, outputs = network.forward(module, parallel)
    with tracing() as backward:
        loss.backward()
    parallel.reduce_gradients(module)
    missing = missing_overlap(parallel, "forward", forward)
    missing += missing_overlap(parallel, "backward", backward)
    return compare_step(parallel, module, outputs, network.expected(parallel)) | {"route": missing}


def overlap(job: Job, dtype: torch.dtype) -> Findings:
    if not collectives_to_overlap(job.context()):
        raise NotApplicable("no activation is sent without --tp or --cp")
    return overlapped(LanguageModel, job, dtype, even=True)


def recomputed_blocks(job: Job, dtype: torch.dtype) -> Findings:
    parallel = job.context(OVERLAP)
    network = LanguageModel.fitting(parallel, even=False)
    model, calls = network.build(parallel, dtype), []
    model.gradient_checkpointing_enable(keep_attention=True)
    for layer in model.decoder.layers:
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer))
    outputs = step(parallel, network, model)
    route = complain_unless(
        len(calls) == 2 * network.LAYERS, "Backward did not run each layer again."
    )
    return compare_step(parallel, model, outputs, network.expected(parallel)) | {"route": route}


def recomputed_heads(job: Job, dtype: torch.dtype) -> Findings:
    parallel = job.context(
        Schedule(overlap=True, recompute_head_groups=True, keep_gathered_input=False)
    )
    network = LanguageModel.fitting(parallel)
    model = network.build(parallel, dtype)
    loss, outputs = network.forward(model, parallel)
    with tracing() as backward:
        loss.backward()
    parallel.reduce_gradients(model)
    # Our ranges around the kernels are named after them, with a suffix in backward.
    kernel = backends.kernel_for(parallel.device, dtype, network.HEAD_SIZE).partition(" ")[0]
    route = complain_unless(kernel in backward, "Backward did not run attention again.")
    return compare_step(parallel, model, outputs, network.expected(parallel)) | {"route": route}


def reduction(job: Job, dtype: torch.dtype) -> Findings:
    parallel = job.context(OVERLAP)
    if parallel.groups.stage.size == 1:
        raise NotApplicable("one rank has no gradient to reduce")
    network = LanguageModel.fitting(parallel)
    model = network.build(parallel, dtype)
    loss, outputs = network.forward(model, parallel)
    with parallel.reducing_gradients(model):
        loss.backward()
    return compare_and_clip(parallel, model, outputs, network.expected(parallel))


def ddp(job: Job, dtype: torch.dtype) -> Findings:
    parallel = _context_with_copies(job)
    network = LanguageModel.fitting(parallel)
    model = network.build(parallel, dtype)
    outputs = step(parallel, network, parallel.ddp(model, find_unused_parameters=False))
    return compare_and_clip(parallel, model, outputs, network.expected(parallel))


def fsdp(job: Job, dtype: torch.dtype) -> Findings:
    parallel = _context_with_copies(job)
    network = LanguageModel.fitting(parallel)
    model = parallel.fully_shard(network.build(parallel, dtype))
    model.gradient_checkpointing_enable()
    outputs = step(parallel, network, model)
    route = complain_unless(
        all(map(is_fully_sharded, model.parameters())), "FSDP left parameters unsharded."
    )
    found = compare_and_clip(parallel, model, outputs, network.expected(parallel))
    return found | {"route": route}


def _context_with_copies(job: Job) -> ParallelContext:
    parallel = job.context(OVERLAP)
    if parallel.groups.dp_cp.size == 1:
        raise NotApplicable("no two ranks hold the same weights without --cp or --dp")
    return parallel


def compare_and_clip(
    parallel: ParallelContext, model: nn.Module, outputs: Tensors, expected: Expected
) -> Findings:
    found = compare_step(parallel, model, outputs, expected)
    found["gradients"].append(_compare_norm(parallel, model, expected))
    return found


def _compare_norm(parallel: ParallelContext, model: nn.Module, expected: Expected) -> Difference:
    norm = torch.cat([x.flatten() for x in expected.gradients.values()]).norm()
    limit = LIMITS[next(model.parameters()).dtype]
    return compare("the norm for clipping", parallel.clip_grad_norm_(model, 1.0), norm, limit)
