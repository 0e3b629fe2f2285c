"""A delta net in a layout, held to the recurrence written out in float64."""

import random
from dataclasses import dataclass

import torch
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import Partition, recompute
from tests.delta_net.written_out import layer_written_out

DIM = 7
EXACT = {"rtol": 1e-10, "atol": 1e-10}


@dataclass(frozen=True)
class Case:
    length: int = 70
    batch: int = 2
    key_heads: int = 3
    ratio: int = 2
    key_width: int = 4
    value_width: int = 5
    taps: int = 4
    documents: tuple[int, ...] | None = None
    padded: bool = False
    layout: str = "sbh"
    cut: str = "gathered"  # "given" passes the partition; "lopsided" leaves the first rank empty
    recomputed: bool = False

    @classmethod
    def of_seed(cls, seed):
        pick = random.Random(seed).choice
        length = pick([1, 2, 3, 7, 31, 63, 64, 65, 100, 129])
        borders = sorted(pick(range(length + 1)) for _ in range(pick([1, 2, 6])))
        return cls(
            length,
            batch=pick([1, 2, 3]),
            key_heads=pick([1, 2, 3, 5, 12]),
            ratio=pick([1, 2, 3]),
            key_width=pick([2, 4]),
            value_width=pick([2, 5]),
            taps=pick([1, 2, 4, 4]),
            documents=pick([None, (0, *borders, length)]),
            padded=pick([False, True]),
            layout=pick(["sbh", "bsh"]),
            cut=pick(["gathered", "given", "lopsided"]),
            recomputed=pick([False, False, True]),
        )

    def build(self, **options):
        sizes = (self.key_heads, self.key_heads * self.ratio, self.key_width, self.value_width)
        layer = GatedDeltaNet(DIM, *sizes, conv_kernel_size=self.taps, **options).double()
        weights = {name: 0.5 * torch.randn_like(w) for name, w in full_state_dict(layer).items()}
        # Some heads remember for many chunks, and others forget at once.
        weights["A_log"] = torch.linspace(-6, 2, sizes[1]).double()
        layer.load_state_dict(weights)
        return layer

    def padding(self):
        """Pad the samples on the left and on the right."""
        positions, reach = torch.arange(self.length), self.length // 3 + 2
        left, right = torch.randint(reach, (2, self.batch, 1))
        return (positions < left) | (positions >= self.length - right) if self.padded else None


def run_layer(parallel, case, layer, x, padding):
    cut = parallel.partition(case.length)
    if case.cut == "lopsided" and len(cut) > 1:
        cut = Partition((0, *cut.sizes[1:-1], cut.sizes[0] + cut.sizes[-1]))
    options = {"mask": padding, "input_layout": case.layout, "cu_seqlens": case.documents}
    options["partition"] = cut if case.cut == "given" else None
    dim = case.layout.index("s")
    local = parallel.split_sequence(x.movedim(0, dim), dim, partition=cut)
    out = recompute(layer, local, **options) if case.recomputed else layer(local, **options)
    return parallel.gather_sequence(out, dim, partition=cut).movedim(dim, 0)


def check(parallel, case, prepare=lambda layer: None):
    layer, padding = case.build(), case.padding()
    weights = {name: w.clone().requires_grad_() for name, w in full_state_dict(layer).items()}
    x, upstream = torch.randn(2, case.length, case.batch, DIM).double()
    theirs, ours = x.clone().requires_grad_(), x.clone().requires_grad_()
    expected = layer_written_out(weights, theirs, case.key_heads, padding, case.documents)
    expected.backward(upstream)

    prepare(layer)
    actual = run_layer(parallel, case, layer, ours, padding)
    actual.backward(upstream)
    parallel.reduce_gradients(layer)
    if torch.distributed.is_initialized():  # each rank has its term of the input's gradient
        torch.distributed.all_reduce(ours.grad)
        ours.grad /= torch.distributed.get_world_size()
    assert_close(
        (actual, ours.grad, dict(full_gradients(layer))),
        (expected, theirs.grad, {name: w.grad for name, w in weights.items()}),
        **EXACT,
        msg=lambda text: f"{case}: {text}",
    )
