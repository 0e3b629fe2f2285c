"""Time our attention call beside torch's own, forward plus backward, on one device."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask

BATCH, HEADS, HEAD_SIZE, ROUNDS, WARM_UP = 2, 16, 128, 9, 2


def compare(device, tokens, mask):
    """Return the median milliseconds of ours and of torch's, which take turns."""
    shape = (4, tokens, BATCH, HEADS, HEAD_SIZE)
    *qkv, upstream = torch.randn(shape, device=device, dtype=torch.bfloat16)
    qkv = [x.requires_grad_() for x in qkv]
    visible = None if mask.tensor is None else ~mask.tensor

    def ours():
        return backends.attention(*qkv, mask)

    def theirs():
        by_head = (x.permute(1, 2, 0, 3) for x in qkv)
        out = F.scaled_dot_product_attention(*by_head, visible, is_causal=mask.after == 0)
        return out.permute(2, 0, 1, 3)

    def milliseconds(forward):
        backends.synchronize(device)
        start = time.perf_counter()
        torch.autograd.grad(forward(), qkv, upstream)
        backends.synchronize(device)
        return 1000 * (time.perf_counter() - start)

    rounds = [(milliseconds(ours), milliseconds(theirs)) for _ in range(WARM_UP + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[WARM_UP:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: detected")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192])
    args = parser.parse_args()
    device = backends.select_device(args.device)
    print(f"{backends.describe_device(device)}; bfloat16, {HEADS} heads of {HEAD_SIZE}")
    print(f"{'tokens':>6}  {'mask':12}{'kernel':22}{'ours, ms':>9}{'torch, ms':>11}{'ratio':>7}")
    for tokens in args.tokens:
        padding = torch.arange(tokens) >= torch.tensor([[tokens], [tokens // 2]])
        masks = {
            "none": AttentionMask(),
            "causal": AttentionMask(after=0),
            "key padding": AttentionMask(padding[:, None, None].to(device)),
        }
        for name, mask in masks.items():
            kernel = backends.kernel_for(device, torch.bfloat16, HEAD_SIZE, mask)
            ours, theirs = compare(device, tokens, mask)
            print(f"{tokens:6}  {name:12}{kernel:22}{ours:9.2f}{theirs:11.2f}{ours / theirs:7.2f}")


if __name__ == "__main__":
    main()
