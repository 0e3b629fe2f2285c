"""Time our attention call and our layers beside plain PyTorch, forward plus backward.

PyTorch runs once with each back end of `scaled_dot_product_attention` forced, and its best counts.
The contestants share their weights, are checked to agree, and take turns on one device.
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import stock_layers
import torch
from stock_layers import HEAD_SIZE
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.diffusion import DiTBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext

DTYPE = torch.bfloat16
BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def leaf(device, *shape):
    return torch.randn(shape, device=device, dtype=DTYPE, requires_grad=True)


def calls(device, tokens):
    """Yield each case's name, our forward, PyTorch's, and the tensors that get gradients."""
    qkv = [leaf(device, tokens, 2, 16, HEAD_SIZE) for _ in range(3)]
    padding = torch.arange(tokens) >= torch.tensor([[tokens], [tokens // 2]])
    padding = padding[:, None, None].to(device)
    for name, mask, options in (
        ("no mask", AttentionMask(), {}),
        ("causal", AttentionMask(after=0), {"causal": True}),
        ("key padding", AttentionMask(padding), {"visible": ~padding}),
    ):
        name += f" ({backends.kernel_for(device, DTYPE, HEAD_SIZE, mask)})"
        theirs = partial(stock_layers.attend, *qkv, **options)
        yield name, partial(backends.attention, *qkv, mask), theirs, qkv


def layers(device, tokens):
    """As `calls`, at the widths of Wan 2.1 1.3B and Llama 3.2 3B."""
    parallel = ParallelContext.single_device(device, params_dtype=DTYPE)

    x = leaf(device, tokens, 1, 1536)
    layer = ParallelAttention(1536, None, 12, 1536, parallel=parallel).to(device)
    theirs = partial(stock_layers.attention, layer, x, x)
    yield "ParallelAttention", partial(layer, x), theirs, [x, *layer.parameters()]

    rope = RotaryEmbedding((44, 42, 42), interleaved=True)
    options = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True, "rope": rope}
    layer = DiTBlock(1536, 12, 8960, **options, parallel=parallel).to(device)
    table = rope.grid_table((-(-tokens // 256), 16, 16), device=device)[:tokens]
    inputs = x, leaf(device, 512, 1, 1536), leaf(device, 1, 6, 1536), table
    theirs = partial(stock_layers.wan_block, layer, *inputs)
    yield "Wan DiTBlock", partial(layer, *inputs), theirs, [*inputs[:3], *layer.parameters()]

    x, rope = leaf(device, tokens, 1, 3072), RotaryEmbedding(HEAD_SIZE)
    options = {"norm_type": "rmsnorm", "activation_fn": "swiglu", "num_key_value_heads": 8}
    options |= {"attention_bias": False, "mlp_bias": False, "causal": True, "rope": rope}
    layer = TransformerLayer(3072, 24, 8192, **options, parallel=parallel).to(device)
    table = rope.table(torch.arange(tokens, device=device), DTYPE)
    theirs = partial(stock_layers.llama_layer, layer, x, table)
    ours = partial(layer, x, rotary_pos_emb=table)
    yield "causal TransformerLayer", ours, theirs, [x, *layer.parameters()]


def contestants(ours, theirs):
    """Return the forward passes by name, each with the back ends that it may use."""
    expected, entries = ours().float(), {"ours": (ours, [*BACK_ENDS.values(), SDPBackend.MATH])}
    for name, back_end in BACK_ENDS.items():
        try:
            with sdpa_kernel(back_end), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                error = (theirs() - expected).norm() / expected.norm()
        except RuntimeError as refusal:
            if "No available kernel" in str(refusal) or "No viable backend" in str(refusal):
                continue
            raise
        if not error < 0.02:
            raise SystemExit(f"Our output and that of PyTorch's {name} differ by {error:.3f}.")
        entries[name] = theirs, [back_end]
    return entries


def race(device, ours, theirs, leaves, rounds, steps):
    """Return each contestant's milliseconds a step, round by round, after one round to warm up."""
    entries, upstream = contestants(ours, theirs), torch.randn_like(ours())

    def milliseconds(forward, back_ends):
        with sdpa_kernel(back_ends):
            backends.synchronize(device)
            start = time.perf_counter()
            for _ in range(steps):
                torch.autograd.grad(forward(), leaves, upstream)
            backends.synchronize(device)
        return 1000 * (time.perf_counter() - start) / steps

    names, times = list(entries), {name: [] for name in entries}
    for turn in range(1 + rounds):
        # A hot card slows down, so nobody always follows the same contestant.
        for name in names if turn % 2 else names[::-1]:
            times[name].append(milliseconds(*entries[name]))
    return {name: values[1:] for name, values in times.items()}


def report(case, tokens, times):
    medians = {name: statistics.median(values) for name, values in times.items()}
    best = min(medians.keys() - {"ours"}, key=medians.get)
    ratios = [ours / theirs for ours, theirs in zip(times["ours"], times[best], strict=True)]
    low, ratio, high = statistics.quantiles(ratios)
    cells = "".join(f"{medians.get(name, float('nan')):10.2f}" for name in ("ours", *BACK_ENDS))
    print(f"{case:30}{tokens:7}{cells}{ratio:8.2f} ({low:.2f} to {high:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: detected")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192, 32768])
    parser.add_argument("--rounds", type=int, default=10, help="at least 2")
    args = parser.parse_args()
    device = backends.select_device(args.device)
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{backends.describe_device(device)}; {versions}; bfloat16; median milliseconds")
    names = "".join(f"{name:>10}" for name in ("ours", *BACK_ENDS))
    print(f"{'':30}{'tokens':>7}{names}    ours over the best (quartiles)")
    for cases in (calls, layers):
        for tokens in args.tokens:
            steps = min(max(32768 // tokens, 1), 16)  # short steps are queued, as in training
            for case, *problem in cases(device, tokens):
                report(case, tokens, race(device, *problem, args.rounds, steps))


if __name__ == "__main__":
    main()
