"""torch_npu's operators on the CPU: the training attention here, the rest in other files."""

from itertools import pairwise

import torch

from . import grouped, npu_block_sparse, npu_others
from .common import Block, band, draw_seed, open_library, pack, register, require, sequences
from .npu_others import DTYPES, check_compressed
from .npu_schemas import SCHEMAS

LANES = 8
MOST_TOKENS = 2**20


def install(stack, calls, version="2.9"):
    library = open_library(stack, "npu", "FRAGMENT")
    for schema in SCHEMAS[version]:
        library.define(schema)
    for suffix in [""] if version == "2.9" else ["", "_v3"]:
        name, grad = f"npu_fusion_attention{suffix}", f"npu_fusion_attention_grad{suffix}"
        register(library, name, forward, "CPU", calls)
        register(library, name, with_derivative, "Autograd")
        register(library, name, forward_shapes, "Meta")
        register(library, grad, backward, "CPU", calls)
        register(library, grad, backward_shapes, "Meta")
    if version != "2.9":
        npu_block_sparse.install(library, calls)
    npu_others.install(library, calls)
    grouped.install_npu(library, calls)


def to_bnsd(x, call):
    layout, heads = call.input_layout, call.head_num
    require(layout in ("SBH", "BSH", "BSND", "BNSD", "TND"), f"unknown layout {layout!r}")
    require(x.dim() == len(layout), f"{layout} has {len(layout)} axes")
    if layout.endswith("H"):
        require(call.query.shape[2] % heads == 0, "head_num does not divide the width")
        x = x.unflatten(2, (-1, call.query.shape[2] // heads))
    axes = layout.replace("H", "ND")
    return x.permute(*map(axes.index, "BNSD"))


def from_bnsd(x, call):
    layout = call.input_layout
    x = x.permute(*map("BNSD".index, layout.replace("H", "ND")))
    return (x.flatten(2) if layout.endswith("H") else x).contiguous()


def bounds_of(ends, tokens):
    require(ends is not None, "TND needs the sequences' lengths")
    if isinstance(ends, torch.Tensor):
        require(ends.dim() == 1 and ends.dtype == torch.int64, "lengths are an int64 vector")
    require(tokens <= MOST_TOKENS, "at most 1M packed tokens")
    bounds = [0, *(ends.tolist() if isinstance(ends, torch.Tensor) else ends)]
    require(len(bounds) <= 1025, "at most 1024 sequences")
    require(bounds[-1] == tokens, "lengths are cumulative and cover all tokens")
    require(all(a < b for a, b in pairwise(bounds)), "a sequence is empty, or a zero leads")
    return bounds


def cut(x, call, ends):
    if call.input_layout == "TND":
        require(x.dim() == 3, "TND has 3 axes")
        require(call.softmax_layout in ("", "TND"), "softmax_layout is empty or TND")
        return sequences(x, bounds_of(ends, len(x)))
    require(ends is None and not call.softmax_layout, "only TND takes lengths or softmax_layout")
    return [to_bnsd(x, call)]


def join(parts, call):
    return pack(parts) if call.input_layout == "TND" else from_bnsd(parts[0], call)


def hidden_of(call, batch, sq, sk):
    mask, mode = call.atten_mask, call.sparse_mode
    require(0 <= mode <= (8 if call.input_layout == "TND" else 6), f"sparse_mode is {mode}")
    if mask is None:  # whatever the mode says
        return None
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask is bool or uint8")
    if mode in (0, 1):
        require(call.input_layout != "TND", "TND takes no mask for each sample")
        shapes = [(), (1, 1), (batch, 1), (batch, call.head_num)]
        require(mask.shape in [(*s, sq, sk) for s in shapes], f"atten_mask is {list(mask.shape)}")
        if mode == 0:  # it skips what is outside a band from the top left, whatever the mask says
            outside = band(sq, sk, call.pre_tockens + sk - sq, call.next_tockens + sq - sk)
            require((mask.bool() | ~outside).all(), "the mask shows keys outside the band")
        return mask.bool()
    require(mode in (2, 3, 4), f"sparse_mode {mode} is not modelled")
    check_compressed(mask)
    if mode == 4:
        require(call.pre_tockens + call.next_tockens >= 0, "the band is empty")
        return band(sq, sk, call.pre_tockens, call.next_tockens)
    return band(sq, sk, sq + sk, 0 if mode == 3 else sq - sk)


def blocks_of(call, scale, seed):
    q, k, v, pse = call.query, call.key, call.value, call.pse
    require(q.dtype in DTYPES and q.dtype == k.dtype == v.dtype, "wrong dtype")
    require(q.numel() and k.numel(), "an axis is empty")
    require(0 < call.keep_prob <= 1, "keep_prob is in (0, 1]")
    require(call.padding_mask is None, "padding_mask is not supported")
    require(call.prefix is None, "prefix is not modelled")
    if call.sink is not None:
        require(call.sink.shape == (call.head_num,), "sink has one entry for each head")
        require(call.sink.dtype == torch.float32, "sink is float32")
    require(call.inner_precise in (0, 1, 2), "inner_precise is 0, 1 or 2")
    blocks = []
    keys, values = (cut(x, call, call.actual_seq_kvlen) for x in (k, v))
    queries = cut(q, call, call.actual_seq_qlen)
    require(len(queries) == len(keys), "the two lists of lengths are equally long")
    for query, key, value in zip(queries, keys, values, strict=True):
        (batch, heads, sq, head_dim), sk = query.shape, key.shape[2]
        require(heads == call.head_num <= 256, f"head_num={call.head_num} for {heads} heads")
        require(head_dim == key.shape[3] <= 768, "heads are equally wide, up to 768")
        require(batch == len(key) <= 2 * MOST_TOKENS, "batch sizes are equal, up to 2M")
        require(max(sq, sk) <= MOST_TOKENS, "a sequence has at most 1M tokens")
        hidden = hidden_of(call, batch, sq, sk)
        if call.input_layout == "TND" and hidden is not None:
            require(not hidden.all(-1).any(), "in TND every row must see a key")
        if pse is not None:
            shapes = (batch, heads, sq, sk), (1, heads, sq, sk), (batch, heads, 1, sk)
            require(pse.shape in shapes and call.input_layout != "TND", f"pse is {list(pse.shape)}")
            require(pse.dtype == q.dtype and pse.isfinite().all(), "pse is finite, in q's dtype")
        options = {
            "hidden": hidden,
            "bias": None if pse is None else pse.double() * scale,
            "dropout": 1 - call.keep_prob,
            "seed": seed + len(blocks),
        }
        blocks.append(Block(query, key, value, scale, **options))
    return blocks


def join_statistics(parts, call):
    """Return [B, N, S, 8]. For TND it is [T, N, 8], but only on request stored in that order."""
    if call.input_layout != "TND":
        joined = parts[0]
    elif call.softmax_layout == "TND":
        joined = pack(parts)
    else:
        joined = torch.cat([part.flatten() for part in parts]).view(-1, call.head_num)
    return joined[..., None].repeat_interleave(LANES, -1)


def cut_statistics(x, call):
    require(x.dtype == torch.float32 and x.is_contiguous(), "statistics are contiguous float32")
    require(x.shape == statistics_shape(call), f"the statistics are {list(x.shape)}")
    require((x == x[..., :1]).all(), "all lanes hold the same number")
    if call.input_layout != "TND":
        return [x[..., 0]]
    bounds = bounds_of(call.actual_seq_qlen, len(x))
    if call.softmax_layout == "TND":
        return sequences(x[..., 0], bounds)
    return [x[a:b, :, 0].reshape(1, call.head_num, -1) for a, b in pairwise(bounds)]


def statistics_shape(call):
    packed = call.input_layout == "TND"
    return (*(call.query if packed else to_bnsd(call.query, call)).shape[:-1], LANES)


def random_state(call, seed):
    if call.op.endswith("_v3"):
        return call.query.new_full((1,), seed, dtype=torch.int64), call.query.new_zeros(1).long()
    return seed, 0, int(call.keep_prob < 1)


def forward(call):
    seed = draw_seed(call.keep_prob < 1)
    results = [block.forward(call.sink) for block in blocks_of(call, call.scale, seed)]
    outs, *statistics = zip(*results, strict=True)
    row_max, row_sum = (join_statistics(parts, call) for parts in statistics)
    return join(outs, call), row_max, row_sum, call.query.new_empty(0), *random_state(call, seed)


def backward(call):
    require(call.dy.dtype == call.attention_in.dtype == call.query.dtype, "dtypes differ")
    require(call.dy.shape == call.attention_in.shape == call.query.shape, "shapes differ")
    require(call.keep_prob == 1 or getattr(call, "numels", 1), "dropout needs forward's numels")
    blocks = blocks_of(call, call.scale_value, int(call.seed) if call.keep_prob < 1 else 0)
    grads, outs = (cut(x, call, call.actual_seq_qlen) for x in (call.dy, call.attention_in))
    maxima, sums = (cut_statistics(x, call) for x in (call.softmax_max, call.softmax_sum))
    results, dsink = [], call.query.new_empty(0) if call.sink is None else 0
    for block, grad, out, row_max, row_sum in zip(blocks, grads, outs, maxima, sums, strict=True):
        blind = (block.scores == -torch.inf).all(-1)
        lse = (row_max.double() + row_sum.log()).masked_fill(blind, torch.nan)
        results.append(block.backward(grad, out, lse))
        if call.sink is not None:
            share = (call.sink[:, None] - lse).exp()
            dsink = dsink - (share * (grad.double() * out).sum(-1)).sum((0, 2)).float()
    dq, dk, dv = (join(parts, call) for parts in zip(*results, strict=True))
    return dq, dk, dv, dq.new_empty(0), dsink


def forward_shapes(call):
    q, shape = call.query, statistics_shape(call)
    row_max, row_sum = (q.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return q.new_empty(q.shape), row_max, row_sum, q.new_empty(0), *random_state(call, 0)


def backward_shapes(call):
    shapes = call.query.shape, call.key.shape, call.value.shape, (0,)
    dsink = call.query.new_empty(0) if call.sink is None else torch.empty_like(call.sink)
    return *(call.query.new_empty(shape) for shape in shapes), dsink


def with_derivative(call):
    arguments = dict(vars(call))
    tensors = [arguments.pop(name) for name in ("query", "key", "value", "sink")]
    return Derivative.apply(*tensors, arguments.pop("op"), arguments)


class Derivative(torch.autograd.Function):
    """Like the vendor's, it drops any gradient of the statistics without a word."""

    @staticmethod
    def forward(ctx, q, k, v, sink, name, arguments):
        with torch._C._AutoDispatchBelowAutograd():
            results = getattr(torch.ops.npu, name)(q, k, v, sink=sink, **arguments)
        ctx.save_for_backward(q, k, v, sink, *results[:3])
        state = dict(zip(("seed", "offset", "numels"), results[4:], strict=False))
        ctx.name, ctx.arguments = name, {**arguments, **state}
        return results

    @staticmethod
    def backward(ctx, grad, *_):
        q, k, v, sink, out, row_max, row_sum = ctx.saved_tensors
        arguments = {**ctx.arguments, "softmax_max": row_max, "softmax_sum": row_sum}
        arguments.update(attention_in=out, scale_value=arguments.pop("scale"))
        arguments.pop("dropout_mask", None)
        operator = getattr(torch.ops.npu, ctx.name.replace("attention", "attention_grad"))
        dq, dk, dv, _, dsink = operator(q, k, v, grad, sink=sink, **arguments)
        return dq, dk, dv, None if sink is None else dsink, None, None
