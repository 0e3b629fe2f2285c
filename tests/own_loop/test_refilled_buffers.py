"""A caller refills a buffer between two forward passes, and then runs one backward pass."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mindspeed_mm.models.common.vocabulary import VocabParallelHead
from mindspeed_mm.parallel import recompute
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import WIDTH, Case
from tests.own_loop.written_out_block import FLOAT64, HEAD_GROUPS, REGATHER, RING, Twins, close

in_place_error = partial(pytest.raises, RuntimeError, match="modified by an inplace operation")


def contents(twins, name):
    """Return two values for an argument, each as our block takes it and as the formula does."""
    if name == "mask":
        masks = torch.rand(2, 2, twins.length, twins.length) < 0.4
        return [(mask, {"mask": mask}) for mask in masks]
    if name == "cu_seqlens":
        return [(torch.tensor(ends), {"cu_seqlens": ends}) for ends in ([0, 4, 9], [0, 5, 9])]
    return [(twins.split(table, "cp"), {"table": table}) for table in map(twins.table, (0, 3))]


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def in_a_closure(block, x, **arguments):
    return recompute(lambda x: block(x, **arguments), x, keep_attention=False)


def two_passes(twins, name, call, refills=True, **fixed):
    """Run both blocks on both values, and return our loss. The formula gets its gradients."""
    values = contents(twins, name)
    buffer, loss = values[0][0].clone(), 0
    for value, plainly in values:
        x, upstream = twins.draw(), twins.draw()
        argument = {name: buffer.copy_(value) if refills else value}
        out = call(twins.block, twins.split(x), **argument, **fixed, partition=twins.partition)
        loss = loss + (twins.gather(out) * upstream).sum()
        twins.plain(x, **plainly, **fixed).backward(upstream)
    return loss


@pytest.mark.parametrize(
    ("layout", "name", "call"),
    [
        (RING, "mask", directly),
        ({}, "mask", recompute),
        ({}, "mask", in_a_closure),
        ({}, "cu_seqlens", in_a_closure),
        ({}, "rotary_pos_emb", in_a_closure),
        ({"cp": 2, "schedule": HEAD_GROUPS}, "mask", directly),
        ({"cp": 2, "schedule": HEAD_GROUPS}, "rotary_pos_emb", directly),
        ({"tp": 2, "schedule": REGATHER}, "rotary_pos_emb", directly),
    ],
)
def test_backward_raises_on_every_rank_and_separate_tensors_work(layout, name, call):
    def check(parallel):
        twins = Twins(parallel)
        two_passes(twins, name, call, refills=False).backward()
        twins.assert_same_gradients()
        loss = two_passes(twins, name, call)
        with in_place_error():
            loss.backward()

    run_ranks(check, **layout, **FLOAT64)


@pytest.mark.parametrize("layout", [RING, {"cp": 2, "schedule": HEAD_GROUPS}])
def test_document_borders_that_were_read_into_numbers(layout):
    def check(parallel):
        twins = Twins(parallel)
        two_passes(twins, "cu_seqlens", directly).backward()
        twins.assert_same_gradients()

    run_ranks(check, **layout, **FLOAT64)


@pytest.mark.parametrize(("layout", "fixed"), [(RING, {}), ({}, {"cu_seqlens": [0, 4, 9]})])
def test_a_mask_that_a_saved_tensor_hook_has_copied(layout, fixed):
    def check(parallel):
        twins = Twins(parallel, causal=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            loss = two_passes(twins, "mask", directly, **fixed)
        loss.backward()
        twins.assert_same_gradients()

    run_ranks(check, **layout, **FLOAT64)


def test_a_ring_takes_a_mask_that_was_made_in_inference_mode():
    def check(parallel):
        twins = Twins(parallel)
        x, upstream = twins.draw(), twins.draw()
        with torch.inference_mode():
            mask = torch.rand(2, 9, 9) < 0.4
        twins.gather(twins.block(twins.split(x), mask)).backward(upstream)
        twins.plain(x, mask.clone()).backward(upstream)
        twins.assert_same_gradients()

    run_ranks(check, **RING, **FLOAT64)


def test_the_table_of_a_users_own_rope_under_head_groups():
    def check(parallel):
        layer, angles = Case(rope=True).build(), torch.randn(5, 1, 1, 8).double()
        out = layer(torch.randn(5, 2, WIDTH).double(), rotary_pos_emb=angles)
        angles.add_(1)
        with in_place_error():
            out.sum().backward()

    run_ranks(check, schedule=HEAD_GROUPS, **FLOAT64)


@dataclass
class Batch:
    scale: torch.Tensor


@pytest.mark.parametrize(
    "call",
    [
        lambda x, scale: recompute(lambda x, scale: (x * scale).sin(), x, scale),
        lambda x, scale: recompute(lambda x, scale: (x * scale).sin(), x, scale=scale[:]),
        lambda x, scale: recompute(lambda x, pair: (x * pair[1]).sin(), x, (None, scale)),
        lambda x, scale: recompute(lambda x, rest: (x * rest["s"][0]).sin(), x, {"s": [scale]}),
        lambda x, scale: recompute(lambda x, batch: (x * batch.scale).sin(), x, Batch(scale)),
    ],
)
def test_recompute_watches_the_tensors_in_its_arguments(call):
    x, scale = torch.randn(3, requires_grad=True), torch.randn(3)
    out = call(x, scale)
    scale.add_(1)
    with in_place_error():
        out.sum().backward()


def test_recompute_sees_lists_and_dicts_as_they_were():
    def function(x, batch, seen):
        seen.append(len(seen))
        return (x * batch["scale"] + len(seen)).sin()

    def gradient(call):
        batch, seen, loss = {}, [], 0
        for scale in scales:
            batch["scale"] = scale
            loss = loss + call(function, x, batch, seen=seen).sum()
        return torch.autograd.grad(loss, x), seen

    x, scales = torch.randn(3).double().requires_grad_(), torch.randn(2, 3).double()
    close(gradient(recompute), gradient(directly))


def test_a_recomputed_function_may_count_its_calls_in_an_argument():
    def function(x, calls):
        calls.add_(1)
        return x.sin()

    x, calls = torch.randn(3, requires_grad=True), torch.zeros(())
    sum(recompute(function, x, calls=calls).sum() for _ in range(2)).backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())


@pytest.mark.parametrize("tile_tokens", [None, 3])
def test_refilled_labels(tile_tokens):
    head, plain = VocabParallelHead(4, 7, tile_tokens=tile_tokens), nn.Linear(4, 7, bias=False)
    plain.load_state_dict(head.state_dict())
    buffer, loss = torch.empty(5, dtype=torch.int64), 0
    for x, labels in zip(torch.randn(2, 5, 4), torch.randint(7, (2, 5)), strict=True):
        loss = loss + head.loss(x, buffer.copy_(labels)) + F.cross_entropy(plain(x), labels)
    loss.backward()
    torch.testing.assert_close(head.weight.grad, plain.weight.grad)
