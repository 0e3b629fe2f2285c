"""Measure `parallelize` on stock models, with 2 CPU ranks.

    python benchmarks/stock.py wan --cp 2 --link slow --rounds 21
    python benchmarks/stock.py vae --cp 2 --link unlimited

"wan" races a stock Wan against diffusers' own context parallelism and against our port. With
`--link slow`, the port's bytes take 0.6 times as long as its step does on an unlimited link.
"vae" and "llama" count bytes and memory. "host" times the rules on short and on long sequences.
"""

import copy
import statistics
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import _race
import diffusers
import torch
import torch.nn.functional as F
import transformers
from _saved import saved_bytes
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mindspeed_mm import parallelize
from mindspeed_mm.backends.torch_internals import TorchDispatchMode, pytree
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.models import from_transformers
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import set_random_seed

WIRE_SHARE, UNLIMITED = 0.6, 100_000


def step_of(model: nn.Module, forward: Callable[[nn.Module], Tensor]) -> _race.Step:
    def step() -> Tensor:
        model.zero_grad()
        out = forward(model)
        out.square().mean().backward()
        return out.detach()

    return step


def say(parallel: ParallelContext, what: str, ratio: float, target: str) -> None:
    ratio = _race.on_slowest_rank(parallel, ratio)
    if parallel.cp_rank == 0:
        print(f"{what}: {ratio:.3f} ({target})", flush=True)


def saved_share(
    sharded: nn.Module, untouched: nn.Module, forward: Callable[[nn.Module], Tensor]
) -> float:
    ours, one_device = (saved_bytes(m, partial(forward, m)) for m in (sharded, untouched))
    return ours / one_device


def wan(parallel: ParallelContext, args: Namespace) -> None:
    """Two blocks at half the width of Wan 1.3B, with 2,048 tokens and a prompt of 512."""
    untouched = diffusers.WanTransformer3DModel(num_attention_heads=6, ffn_dim=4480, num_layers=2)
    inputs = torch.randn(1, 16, 8, 32, 32), torch.tensor([500.0]), torch.randn(1, 512, 4096)

    def forward(model: nn.Module) -> Tensor:
        return model(*inputs, return_dict=False)[0]

    theirs = copy.deepcopy(untouched)
    theirs.set_attention_backend("native")
    with patch("torch.accelerator.device_count", return_value=1):  # it divides by this
        theirs.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=args.cp))
    ours = parallelize(copy.deepcopy(untouched))
    models = {"port": from_transformers(untouched), "ours": ours, "diffusers": theirs}
    steps = {name: step_of(model, forward) for name, model in models.items()}
    expected = forward(untouched).detach()
    for step in steps.values():
        torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    say(parallel, "Saved, over one device's", saved_share(ours, untouched, forward), "at most 0.7")
    sent, speeds = {name: _race.bytes_sent(parallel, step) for name, step in steps.items()}, []

    def set_link(_: object) -> None:
        if args.link == "slow":  # set anew for each round, since a machine's own speed drifts
            _race.limit_link(parallel, UNLIMITED)
            seconds = _race.seconds(parallel, steps["port"])
            speeds.append(8e-6 * sent["port"] / (WIRE_SHARE * seconds))
        elif isinstance(args.link, int):
            speeds.append(args.link)
        if speeds:
            _race.limit_link(parallel, speeds[-1])

    times = _race.take_turns(parallel, steps, args.rounds, set_link)
    if args.trace is not None:
        _race.trace(parallel, steps["ours"], args.trace)
    link = f"{statistics.median(speeds):.0f} Mbit/s" if speeds else "unlimited loopback"
    _race.report(parallel, args, f"Wan, {_race.layout_name(parallel)}, {link}", times, sent)


class Necessary(TorchFunctionMode):
    """Add up what two ranks must send each other for an untouched VAE, sharded along the width."""

    bytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (F.conv2d, F.conv3d):
            x, weight, _, stride, *_ = args
            self.bytes += x[..., 0].nbytes * max(weight.shape[-1] - stride[-1], 0)
        elif func is F.group_norm:  # a mean and a variance from each rank
            self.bytes += 2 * 2 * len(args[0]) * args[1] * args[0].element_size()
        elif func is F.scaled_dot_product_attention:
            self.bytes += args[1].nbytes + args[2].nbytes
        return func(*args, **kwargs)


def vae(parallel: ParallelContext, args: Namespace) -> None:
    """The decoders of Stable Diffusion's VAE and of Wan's, at half their channels."""
    ups, downs = ("UpDecoderBlock2D",) * 4, ("DownEncoderBlock2D",) * 4
    cases = [
        (diffusers.AutoencoderKL(3, 3, downs, ups, (64, 128, 256, 256), 2), (1, 4, 32, 32)),
        (diffusers.AutoencoderKLWan(base_dim=48), (1, 16, 2, 16, 16)),
    ]
    for untouched, shape in cases:
        name, ours = type(untouched).__name__, parallelize(copy.deepcopy(untouched))
        forward = partial(lambda latents, model: model.decode(latents).sample, torch.randn(shape))
        with Necessary() as necessary, torch.no_grad():
            expected = forward(untouched)
        step = step_of(ours, forward)
        torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
        share = _race.bytes_sent(parallel, step) / (2 * (necessary.bytes + expected.nbytes))
        say(parallel, f"{name}: bytes, over the necessary ones", share, "1 but for TCP's headers")
        share = saved_share(ours, untouched, forward)
        say(parallel, f"{name}: saved, over one device's", share, "at most 0.7")


class Largest(TorchDispatchMode):
    """Find the most elements of any tensor that an operator makes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in pytree.tree_leaves(result):
            if type(x) is Tensor and not x.is_meta:
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return result


def llama(parallel: ParallelContext, args: Namespace) -> None:
    """A narrow Llama on a padded batch, where a mask or the logits would outweigh all else."""
    batch, length, vocabulary = 2, 4096, 2048
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, **sizes, **heads)
    model = parallelize(transformers.LlamaForCausalLM(config))
    ids = torch.randint(vocabulary, (batch, length))
    real = torch.arange(length) >= torch.tensor([[0], [1000]])
    labels = ids.masked_fill(~real, -100)
    step = step_of(model, lambda model: model(ids, real, labels=labels).loss)
    with Largest() as largest:
        step()
    logits = batch * length * vocabulary
    masks = largest.elements / (batch * length**2)
    say(parallel, "Largest tensor, over the S x S masks", masks, "under 1")
    say(parallel, "Largest tensor, over the logits", largest.elements / logits, "1 / CP")
    say(
        parallel,
        "Bytes, over the logits'",
        _race.bytes_sent(parallel, step) / (4 * logits),
        "under 1",
    )


class Operators(nn.Module):
    """Times rules of each kind that sends nothing. On the meta device, only the host works."""

    seconds = 0.0

    def forward(self, x: Tensor, text: Tensor, table: Tensor, weight: Tensor) -> None:
        begin = time.perf_counter()
        for _ in range(20):
            y = torch.cat([text, F.layer_norm(x * table, (8,))], 1)
            y = F.linear(y.flatten(0, 1), weight).view(2, -1, 2, 4).transpose(1, 2)
            y[:, :, text.shape[1] :].softmax(-1).chunk(2, 2)[1].sum(-1)
        self.seconds = time.perf_counter() - begin


def host(parallel: ParallelContext, args: Namespace) -> None:
    block = Operators()
    parallelize(block, blocks=[block])

    def seconds(length: int) -> float:
        shapes = (2, length, 8), (2, 77, 8), (length, 8), (8, 8)
        block(*(torch.empty(shape, device="meta") for shape in shapes))
        return block.seconds

    ratios = [seconds(2**24 + 1) / seconds(2**8 + 1) for _ in range(args.rounds + 1)][1:]
    say(parallel, "Host time for 16M tokens, over that for 257", statistics.median(ratios), "1")


CASES = {case.__name__: case for case in (wan, vae, llama, host)}


def race(parallel: ParallelContext, args: Namespace) -> None:
    _race.take_one_core(parallel)
    diffusers.logging.set_verbosity_error()
    set_random_seed(0)
    CASES[args.case](parallel, args)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    _race.add_race_arguments(parser)
    args = parser.parse_args()
    with one_line_errors("stock.py"):
        if (args.tp, args.cp) != (1, 2) or args.link is None:
            raise ValueError("Give --cp 2, and a --link on which the bytes can be counted.")
        _race.start(race, args)


if __name__ == "__main__":
    main()
