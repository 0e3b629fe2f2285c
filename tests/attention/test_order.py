"""All ranks start and wait in one order, forward and backward, whatever hooks one of them has."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.models.common.attention import MultiHeadSparseAttentionSBH, ParallelAttention
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext, Schedule, recompute
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import RING
from tests.attention.logs import events, native_collectives

LENGTH, BATCH, WIDTH, HEADS = 16, 3, 16, 8
FRUGAL = {"recompute_head_groups": True, "head_groups": 2}
SCHEDULES = {
    "overlap": Schedule(overlap=True),
    "plain": Schedule(overlap=False),
    "regather": Schedule(overlap=True, keep_gathered_input=False),
    "groups": Schedule(overlap=True, **FRUGAL),
    "groups-plain": Schedule(overlap=False, **FRUGAL),
    "groups-regather": Schedule(overlap=True, keep_gathered_input=False, **FRUGAL),
}
CHECKPOINTS = [
    lambda function, *args: function(*args),
    partial(checkpoint, use_reentrant=False),
    recompute,
]


def wan(parallel):
    norm = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True}
    block = DiTBlock(WIDTH, HEADS, 10, added_key_dim=WIDTH, **norm, parallel=parallel)
    text, image, modulation = (
        torch.randn(*shape, WIDTH).double() for shape in ((5, 3), (2, 3), (3, 6))
    )
    return block, lambda x, cut: block(x, text, modulation, added_key=image, partition=cut)


def decoder_with_lora(parallel):
    """One key/value head lies on both TP ranks, so its gradient is summed in backward."""
    options = {"num_key_value_heads": 5, "head_dim": 2, "fused_qkv": True, "qk_norm": True}
    block = TransformerLayer(WIDTH, 10, 10, causal=True, **options, parallel=parallel)
    add_lora(block, 2, freeze=False)
    return block, lambda x, cut: block(x, partition=cut)


def multi_query(parallel):
    layer = ParallelAttention(WIDTH, None, HEADS, WIDTH, num_key_value_heads=1, parallel=parallel)
    return layer, lambda x, cut: layer(x, partition=cut)


def cross(parallel):
    layer = ParallelAttention(WIDTH, None, HEADS, WIDTH, parallel=parallel)
    return layer, lambda x, cut: layer(x, x.cos(), partition=cut, key_partition=cut)


def joint(parallel):
    block = DualStreamBlock(WIDTH, HEADS, 10, parallel=parallel)
    condition = torch.randn(BATCH, WIDTH).double()
    return block, lambda x, cut: sum(
        block(x, x.cos(), condition, partition=cut, text_partition=cut)
    )


def single_stream(parallel):
    block = SingleStreamBlock(WIDTH, HEADS, 10, parallel=parallel, sequence_dim=1)
    condition = torch.randn(BATCH, WIDTH).double()
    return block, lambda x, cut: block(x.transpose(0, 1), condition, partition=cut).transpose(0, 1)


def sparse(parallel):
    options = {"sparse1d": True, "sparse_n": 3, "parallel": parallel}
    layer = MultiHeadSparseAttentionSBH(WIDTH, None, HEADS, WIDTH, **options)
    return layer, lambda x, cut: layer(x, partition=cut)


BLOCKS = [wan, decoder_with_lora, multi_query, cross, joint, single_stream, sparse]


def spy(module, seen):
    """A hook as people write them: it computes under autograd, and so saves tensors."""

    def hook(module, args, out):
        seen.append(out.square().sum())

    return module.register_forward_hook(hook)


def step(parallel, module, call, x, upstream, wrap):
    """Return the output and all gradients, and the log of forward and backward."""
    cut, split = parallel.partition(LENGTH), partial(parallel.split_sequence, dim=0)
    module.zero_grad()
    leaf = split(x).clone().requires_grad_()
    with events() as log:
        out = wrap(call, leaf, cut)
        out.backward(split(upstream) * len(cut))
    parallel.reduce_gradients(module)
    return [out.detach(), leaf.grad / len(cut), full_gradients(module)], log


def check_orders(parallel, variants):
    alone = ParallelContext.single_device(params_dtype=torch.float64)
    agrees_on_each_call = parallel.settings.schedule == SCHEDULES["groups-regather"]
    for number, (build, wrap, native) in enumerate(variants):
        built = []
        for context in (alone, parallel):
            torch.manual_seed(number)
            built.append(build(context))
        weights = {
            name: 0.3 * torch.randn_like(w) for name, w in full_state_dict(built[0][0]).items()
        }
        for module, _ in built:
            module.load_state_dict(weights)
        data = torch.randn(2, LENGTH, BATCH, WIDTH).double()
        (*expected, gradients), _ = step(alone, *built[0], *data, CHECKPOINTS[0])
        expected = [*(parallel.split_sequence(x, 0) for x in expected), gradients]

        module, call = built[1]
        # Rank 1 has hooks on every leaf, rank 2 on a few, and the others none.
        leaves = [m for m in module.modules() if list(m.parameters(recurse=False))]
        hooked, seen = {1: leaves, 2: leaves[number % 3 :: 3]}.get(dist.get_rank(), []), []
        with native_collectives(native):
            with torch.no_grad():  # the ranks compare the layers' structure
                call(parallel.split_sequence(data[0], 0), parallel.partition(LENGTH))
            for leaf in hooked:
                spy(leaf, seen)
            actual, log = step(parallel, module, call, *data, wrap)
        logs = [None] * dist.get_world_size()
        dist.all_gather_object(logs, log)
        name = build.__name__, wrap, native
        assert all(other == log for other in logs), name
        assert log and (agrees_on_each_call or ("host",) not in log), name
        assert len(seen) >= len(hooked), name
        assert_close(actual, expected, rtol=0, atol=1e-10, msg=lambda m, name=name: f"{name}: {m}")


def run(variants, schedule, **layout):
    settings = {"schedule": SCHEDULES[schedule], "params_dtype": torch.float64, "device": "cpu"}
    run_ranks(check_orders, variants, **layout, **settings, timeout=600)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_ranks_with_and_without_hooks_log_the_same(schedule):
    shift = list(SCHEDULES).index(schedule)
    variants = [
        (build, CHECKPOINTS[(i + shift) % 3], (i + shift) % 2 == 0)
        for i, build in enumerate(BLOCKS)
    ]
    run(variants, schedule, tp=2, cp=2)


@pytest.mark.parametrize("layout", [{"tp": 4}, {"tp": 2, "cp": 2, **RING}], ids=["tp4", "ring"])
def test_other_layouts(layout):
    run([(build, CHECKPOINTS[1], True) for build in BLOCKS], "overlap", **layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2, "cp": 2}, {"tp": 4}], ids=["tp2-cp2", "tp4"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_combination(schedule, layout):
    run(list(product(BLOCKS, CHECKPOINTS, (False, True))), schedule, **layout)


def test_a_hook_sees_the_whole_chunk_once():
    def check(parallel):
        layer, shapes = ParallelAttention(WIDTH, None, HEADS, WIDTH), []
        for linear in (layer.proj_k, layer.proj_out) if dist.get_rank() == 1 else ():
            linear.register_forward_hook(
                lambda _, args, out: shapes.append((args[0].shape, out.shape))
            )
        layer(torch.randn(4, BATCH, WIDTH))
        return shapes

    shapes = run_ranks(check, tp=2, cp=2, schedule=SCHEDULES["overlap"], device="cpu")
    assert shapes == [[], [((8, 3, 16), (8, 3, 8)), ((8, 3, 8), (4, 3, 16))], [], []]


def test_ranks_that_differ_in_structure_all_raise():
    def adapted(layer):
        add_lora(layer, targets="proj_v")

    def overridden(layer):
        layer.core_attention_flash = lambda q, k, v, mask: q

    def check(parallel):
        for change, words in ((adapted, r"proj_v\.adapter"), (overridden, "core_attention_flash")):
            layer = ParallelAttention(WIDTH, None, HEADS, WIDTH)
            if dist.get_rank() == 1:
                change(layer)
            with pytest.raises(ValueError, match=f"differs between ranks.*{words}.*Only hooks"):
                layer(torch.randn(4, BATCH, WIDTH), partition=parallel.partition(8))

    run_ranks(check, cp=2, schedule=SCHEDULES["overlap"], device="cpu")
