"""Block masks in every attention layer, and the functions that build the usual ones."""

import itertools
import pickle
import random
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.testing import assert_close

from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.backends.block_sparse.table import table_of
from mindspeed_mm.backends.mask import with_blocks
from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models.common.attention import (
    AttnType,
    FlashAttention,
    JointAttention,
    MultiHeadSparseAttentionSBH,
    MultiHeadSparseMMAttentionSBH,
    ParallelAttention,
)
from mindspeed_mm.models.common.block_masks import (
    frame_causal_mask,
    neighborhood_mask,
    span_causal_mask,
)
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext, Partition, recompute
from mindspeed_mm.parallel.attention import _ring as ring
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import HYBRID, RING
from tests.backends.cases import Operators
from tests.block_masks import blocks_of, by_token, random_block_mask

ALONE = {"parallel": ParallelContext.single_device()}


def assert_is_mask_of(mask, visible):
    """The mod is right everywhere, and the lists name exactly the partial and the full blocks."""
    batch, length, size = len(visible), visible.shape[-1], mask.BLOCK_SIZE
    assert mask.shape[2:] == (length, length)
    assert create_mask(mask.mask_mod, batch, 1, length, length, "cpu").equal(visible[:, None])
    pooled = partial(torch.max_pool2d, kernel_size=size, ceil_mode=True)
    some, every = pooled(visible[:, None].float()) > 0, pooled((~visible)[:, None].float()) == 0
    for prefix, expected in (("", some & ~every), ("full_", every)):
        for side, blocks in (("kv", expected), ("q", expected.mT)):
            lists = (getattr(mask, f"{prefix}{side}_{x}") for x in ("num_blocks", "indices"))
            assert blocks_of(*lists, blocks.shape[3]).expand_as(blocks).equal(blocks.long())


def test_frames_see_their_window_and_the_first_ones():
    rng = random.Random(0)
    for _ in range(60):
        frames, size, kept = rng.randint(1, 8), rng.randint(1, 6), rng.randint(0, 3)
        window = rng.choice([None, 1, 2, 3, 20])
        visible = torch.zeros(frames, frames, dtype=torch.bool)
        for frame in range(frames):
            earlier = list(range(frame + 1))
            visible[frame, earlier[:kept] + earlier[-(window or frames) :]] = True
        options = {"window": window, "keep_first": kept, "block_size": rng.randint(1, 9)}
        mask = frame_causal_mask(frames, size, **options)
        assert_is_mask_of(mask, by_token(visible[None, None], (size, size), None, None)[0])


def test_every_token_sees_a_box_of_the_same_size():
    rng = random.Random(1)

    def nearest(position, size, width):  # of two that are equally near, the earlier one
        return sorted(range(size), key=lambda other: abs(other - position))[:width]

    for _ in range(40):
        grid = [rng.randint(1, 5) for _ in range(rng.choice([1, 2, 3, 3]))]
        window = [rng.randint(1, 6) for _ in grid]
        visible = torch.zeros(grid * 2, dtype=torch.bool)
        for query in itertools.product(*map(range, grid)):
            for key in itertools.product(*map(nearest, query, grid, window)):
                visible[(*query, *key)] = True
        mask = neighborhood_mask(grid, window, block_size=rng.randint(1, 9))
        assert_is_mask_of(mask, visible.view(1, *mask.shape[2:]))


def test_spans_are_bidirectional_in_causal_text():
    torch.manual_seed(2)
    for length, batch, size in itertools.product((1, 7, 19), (1, 3), (1, 4)):
        ids = torch.randint(3, (batch, length))
        visible = torch.ones(batch, length, length, dtype=torch.bool).tril()
        for sample, i, j in itertools.product(range(batch), range(length), range(length)):
            run = set(ids[sample, i : j + 1].tolist())
            visible[sample, i, j] |= len(run) == 1 and run != {0}
        assert_is_mask_of(span_causal_mask(ids.squeeze(0), block_size=size), visible)
    mask = span_causal_mask(torch.tensor([False, True, True]))
    assert_is_mask_of(mask, torch.tensor([[[1, 0, 0], [1, 1, 1], [1, 1, 1]]]).bool())


def test_long_masks_are_built_from_blocks_alone():
    with Operators() as operators:
        masks = [
            frame_causal_mask(40, 1560, window=4, keep_first=1),
            neighborhood_mask((40, 30, 52), (4, 8, 8)),
            span_causal_mask(torch.arange(62_400) // 1000 % 2),
        ]
    assert all(mask.shape == (1, 1, 62_400, 62_400) for mask in masks)
    assert operators.largest <= 488**2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: frame_causal_mask(0, 4), "frames=0 must be a whole number"),
        (lambda: frame_causal_mask(4, 4, window=0), "window=0 must be a whole number"),
        (lambda: frame_causal_mask(4, 4, keep_first=-1), "keep_first=-1 must be a number"),
        (lambda: neighborhood_mask((4, 4), (3,)), "one size for each axis"),
        (lambda: neighborhood_mask((4, 4), (3, 0)), "window=0 must be a whole number"),
        (lambda: span_causal_mask(torch.zeros(4)), "Pass integers or booleans"),
    ],
)
def test_a_builder_refuses_bad_sizes(build, message):
    with pytest.raises(ValueError, match=message):
        build()


DIM, HEADS, BATCH, VIDEO, TEXT = 12, 3, 2, 21, 5


def layers(parallel):
    """Yield each layer, the sizes of its scores, and a call of it on sharded tokens."""
    sparse = {"sparse1d": True, "sparse_n": 2}
    streams = JoinedStreams(parallel.partition(TEXT), parallel.partition(VIDEO))
    condition, modulation = torch.randn(BATCH, DIM).double(), torch.randn(BATCH, 6, DIM).double()
    prompt, own, both = torch.randn(4, BATCH, DIM).double(), (VIDEO, VIDEO), (VIDEO + TEXT,) * 2

    def self_attention(layer, x, text, mask):
        return [layer(x, mask=mask)]

    def cross_attention(layer, x, text, mask):
        return [layer(x, text, mask=mask)]

    def single_stream(layer, x, text, mask):
        out = layer(streams.join(text, x), condition, mask=streams.reorder_mask(mask))
        return streams.split(out)

    def sparse_joint(layer, x, text, mask):
        return layer(x, text, 1, 3, 7, mask)

    yield TransformerLayer(DIM, HEADS, 8, causal=True), own, self_attention
    yield DiTBlock(DIM, HEADS, 8), own, lambda f, x, _, mask: [f(x, prompt, modulation, mask=mask)]
    yield SingleStreamBlock(DIM, HEADS, 8), both, single_stream
    yield DualStreamBlock(DIM, HEADS, 8), both, lambda f, x, t, mask: f(x, t, condition, mask=mask)
    yield JointAttention(DIM, HEADS, text_first=False), both, lambda f, *inputs: f(*inputs)
    sizes = DIM, None, HEADS, DIM
    yield MultiHeadSparseAttentionSBH(*sizes, **sparse), own, self_attention
    options = {"sparse_group": True, "causal": True, "output_gate": True, "learned_sinks": True}
    yield MultiHeadSparseAttentionSBH(*sizes, **sparse, **options), own, self_attention
    cross = {"attention_type": AttnType.cross_attn}
    yield MultiHeadSparseAttentionSBH(*sizes, **sparse, **cross), (VIDEO, TEXT), cross_attention
    yield MultiHeadSparseMMAttentionSBH(DIM, None, HEADS, 4, DIM, **sparse), both, sparse_joint
    yield MultiHeadSparseMMAttentionSBH(DIM, None, HEADS, 4, DIM), both, sparse_joint


def compare_with_tensors(parallel):
    for layer, lengths, call in layers(parallel):
        with torch.no_grad():  # modulations start at zero, which would hide attention
            for weight in layer.double().parameters():
                weight.add_(0.3 * (weight == 0))
        tokens = [torch.randn(n, BATCH, DIM).double().requires_grad_() for n in (VIDEO, TEXT)]
        results = []
        for mask in random_block_mask(BATCH, HEADS, *lengths, sizes=(2, 3, 5)):
            outs = call(layer, *(parallel.split_sequence(x, 0) for x in tokens), mask)
            out = torch.cat([parallel.gather_sequence(out, 0) for out in outs])
            layer.zero_grad()
            tokens[0].grad = None
            out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
            parallel.reduce_gradients(layer)
            results.append([out, tokens[0].grad, full_gradients(layer)])
        assert_close(*results, rtol=0, atol=1e-10, msg=lambda m, x=layer: f"{type(x)}: {m}")


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 2, "cp": 2}, {"cp": 3, **RING}, {"cp": 4, **HYBRID}],
    ids=["one", "tp2-ulysses2", "ring3", "hybrid2x2"],
)
def test_every_layer_gives_what_it_gives_under_the_tensor(layout):
    run_ranks(compare_with_tensors, **layout)


def flash_attention_alone(parallel):
    qkv = torch.randn(3, VIDEO, BATCH, HEADS, 4).double()
    chunks = [parallel.split_sequence(x, 0, "cp") for x in qkv]
    flash = FlashAttention(causal=True, context_parallel=True)
    masks = random_block_mask(BATCH, HEADS, VIDEO, VIDEO)
    outs = [flash(*chunks, mask, cu_seqlens=[0, 8, VIDEO]) for mask in masks]
    assert_close(*outs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("algorithm", [{}, RING], ids=["ulysses", "ring"])
def test_flash_attention_takes_one(algorithm):
    run_ranks(flash_attention_alone, cp=2, **algorithm)


def attention_and_tokens(length=12):
    torch.manual_seed(0)
    layer = ParallelAttention(DIM, None, HEADS, DIM, **ALONE).double()
    return layer, torch.randn(length, BATCH, DIM).double().requires_grad_()


def documents_mask(documents):
    def same(sample, head, query, key):
        return documents[sample][query] == documents[sample][key]

    return create_block_mask(same, BATCH, None, 12, 12, "cpu", BLOCK_SIZE=4)


def test_a_mask_from_torchs_own_builder():
    (layer, x), documents = attention_and_tokens(), torch.randint(3, (BATCH, 12)).sort().values
    hidden = documents[:, :, None] != documents[:, None]
    assert_close(layer(x, mask=documents_mask(documents)), layer(x, mask=hidden))


@pytest.mark.parametrize("call", [lambda f, *args: f(*args), recompute], ids=["plain", "recompute"])
def test_a_tensor_of_the_mod_that_is_refilled_before_backward_is_noticed(call):
    (layer, x), documents = attention_and_tokens(), torch.randint(3, (BATCH, 12)).sort().values
    out = call(layer, x, None, documents_mask(documents))
    documents.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_variable_of_the_mod_that_a_loop_reassigns_is_noticed():
    (layer, x), outs = attention_and_tokens(), []
    for reach in (1, 5):
        mask = create_block_mask(lambda b, h, i, j: j <= i + reach, 1, 1, 12, 12, "cpu", 4)  # noqa: B023
        outs.append(layer(x, mask=mask))
    outs[1].sum().backward()
    with pytest.raises(RuntimeError, match="assigned anew since the forward pass"):
        outs[0].sum().backward()


def test_only_what_the_mod_really_reads_must_stay_as_it_is():
    layer, x = attention_and_tokens()
    batch = SimpleNamespace(entries={"documents": torch.arange(12) // 5})

    def same(sample, head, query, key):
        return batch.entries["documents"][query] == batch.entries["documents"][key]

    mask = create_block_mask(same, None, None, 12, 12, "cpu", 4)
    batch.entries["loss"] = layer(x, mask=mask).sum()
    batch.entries["loss"].backward()
    out = layer(x, mask=mask)
    batch.entries["documents"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_builders_masks_can_be_pickled():
    layer, x = attention_and_tokens()
    spans = span_causal_mask(torch.arange(24).view(2, 12) // 5)
    for mask in (frame_causal_mask(4, 3), neighborhood_mask((3, 4), (2, 2)), spans):
        assert_close(layer(x, mask=pickle.loads(pickle.dumps(mask))), layer(x, mask=mask))


def test_tensors_without_values_are_refused():
    layer, x = attention_and_tokens()
    with pytest.raises(ValueError, match="Plan the model without the mask"):
        layer.to("meta")(x.to("meta"), mask=frame_causal_mask(4, 3))
    with pytest.raises(ValueError, match="Plan the model without the mask"):
        span_causal_mask(torch.zeros(4, dtype=torch.long, device="meta"))


def test_lists_that_are_edited_are_read_again():
    (layer, x), mask = attention_and_tokens(), frame_causal_mask(3, 4, block_size=4)
    assert layer(x, mask=mask).any()
    mask.full_kv_num_blocks.zero_()
    assert not layer(x, mask=mask).any()


def test_what_was_derived_from_a_mask_goes_with_it():
    (layer, x), mask = attention_and_tokens(), frame_causal_mask(4, 3, block_size=4)
    for border in range(1, 9):
        layer(x, mask=mask, cu_seqlens=[0, border, 12])
    table = weakref.ref(table_of(mask))
    assert len(table().variants) <= 4
    del mask
    assert table() is None


def test_a_mask_from_inference_mode_serves_training_later():
    (layer, x), documents = attention_and_tokens(), [0, 5, 12]
    with torch.inference_mode():
        mask = neighborhood_mask((3, 4), (2, 3), block_size=2)
        expected = layer(x, mask=mask, cu_seqlens=documents)
    out = layer(x, mask=mask, cu_seqlens=documents)
    out.sum().backward()
    assert_close(out, expected)


def refuse_bad_masks(parallel):
    layer = ParallelAttention(DIM, None, HEADS, DIM)
    x = parallel.split_sequence(torch.randn(12, BATCH, DIM), 0)
    different = frame_causal_mask(3, 4, window=1 + parallel.cp_rank, block_size=4)
    with pytest.raises(ValueError, match="The input mask differs between ranks"):
        layer(x, mask=different)
    with pytest.raises(ValueError, match="The input mask differs between ranks"):
        layer(x, mask=frame_causal_mask(3, 4, window=1 + parallel.cp_rank))  # the lists are equal
    counting = frame_causal_mask(3, 4)
    counting.mask_mod = lambda sample, head, query, key: 2 * (key <= query)
    with pytest.raises(TypeError, match="Return booleans"):
        layer(x, mask=counting)
    with pytest.raises(
        ValueError, match=r"\[1, 1, 6, 6\], but the full sequence needs \[2 or 1, 3"
    ):
        layer(x, mask=frame_causal_mask(2, 3))
    with pytest.raises(ValueError, match="The BlockMask is on meta, but the tokens are on cpu"):
        layer(x, mask=frame_causal_mask(3, 4, device="meta"))
    counts, indices = torch.ones(1, 1, 3).int(), torch.full((1, 1, 3, 4), 3).int()
    outside = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4, seq_lengths=(12, 12))
    with pytest.raises(ValueError, match=r"has 3 x 3 blocks\. But it has 3 rows, and lists key"):
        layer(x, mask=outside)


def test_a_bad_mask_is_refused_on_every_rank():
    run_ranks(refuse_bad_masks, cp=2, timeout=60)


@pytest.mark.parametrize(("window", "balances"), [(None, True), (2, False)])
def test_the_ring_redistributes_tokens_only_where_that_evens_out_the_blocks(window, balances):
    mask = with_blocks(AttentionMask(), frame_causal_mask(32, 8, window=window, block_size=8), 1)
    chunks = Partition.balanced(256, 4)
    held, zigzag = (ring._busiest(x(chunks), mask, 256) for x in (ring._as_held, ring._zigzag))
    assert (zigzag < 0.6 * held) if balances else zigzag == held
    assert zigzag <= 1.02 * mask.visible(256, 256) / 4


def compiled_step(parallel):
    rope = RotaryEmbedding(2)
    options = {"rope": rope, "rotary_dim": 2, "output_gate": True, "learned_sinks": True}
    layer = TransformerLayer(DIM, HEADS, 8, causal=True, **options).double()
    cut, blocks = parallel.partition(12), frame_causal_mask(4, 3, window=2, block_size=4)
    x = parallel.split_sequence(torch.randn(12, BATCH, DIM).double(), 0).requires_grad_()
    table = parallel.split_sequence(rope.table(torch.arange(12), torch.float64), 0, "cp")
    for mask in (None, blocks):
        results = []
        for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=mask is None)):
            out = run(x, mask, table, partition=cut)
            layer.zero_grad()
            parallel.gather_sequence(out, 0).square().sum().backward()
            parallel.reduce_gradients(layer)
            results.append([out, full_gradients(layer)])
        assert_close(*results)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling the parallel layers needs 2.13")
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "cp": 2}, {"cp": 2, **RING}])
def test_a_compiled_layer_gives_the_same(layout):
    run_ranks(compiled_step, **layout, timeout=300)
