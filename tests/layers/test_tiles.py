import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.tiles import set_tile_tokens
from mindspeed_mm.models.common.vocabulary import VocabParallelHead
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import run_ranks


class PeakBytes(TorchDispatchMode):
    """Follows the storages that operators return, until they are freed."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and id(held := result.untyped_storage()) not in self.live
        ):
            self.live[id(held)] = held.nbytes()
            weakref.finalize(held, self.live.pop, id(held))
            self.peak = max(self.peak, sum(self.live.values()))
        return result


class Predictor(nn.Module):
    def __init__(self, width, vocab_size):
        super().__init__()
        self.mlp = FeedForward(4, activation_fn="swiglu", inner_dim=width, sequence_dim=1)
        self.head = VocabParallelHead(4, vocab_size, sequence_dim=1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x, labels):
        return self.head.loss(self.mlp(x), labels)


def _step(model, x, labels, *, recompute=False, autocast=False):
    model.zero_grad()
    x = x.clone().requires_grad_()
    run = partial(checkpoint, model, use_reentrant=False) if recompute else model
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = run(x, labels)
    loss.backward()
    return [loss, x.grad, *(p.grad for p in model.parameters())]


def _tiles_change_nothing(parallel, length):
    labels = torch.randint(5, (2, length))
    x = parallel.split_sequence(torch.randn(2, length, 4).double(), 1)
    model = Predictor(7, 5).double()
    expected = _step(model, x, labels)
    for tile_tokens, recompute in [(1, False), (5, False), (5, True), (1000, True)]:
        set_tile_tokens(model, tile_tokens)
        assert_close(_step(model, x, labels, recompute=recompute), expected)


LAYOUTS = {
    "one_device": {},
    "tp2_cp2": {"tp": 2, "cp": 2},
    "no_sp": {"tp": 2, "cp": 2, "sequence_parallel": False},
    "overlap": {"tp": 2, "schedule": Schedule(overlap=True, keep_gathered_input=False)},
}


@pytest.mark.parametrize("length", [13, 1])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_tiles_change_no_number(layout, length):
    run_ranks(_tiles_change_nothing, length, **layout)


def test_tiles_are_recomputed_under_the_same_autocast():
    def compare(parallel):
        model, labels = Predictor(7, 5), torch.randint(5, (2, 13))
        x = parallel.split_sequence(torch.randn(2, 13, 4), 1)
        expected = _step(model, x, labels, autocast=True)
        set_tile_tokens(model, 6)
        actual = _step(model, x, labels, autocast=True, recompute=True)
        assert_close(actual[:2], expected[:2])
        # A weight's gradient is rounded to bfloat16 once per tile.
        for ours, whole in zip(actual[2:], expected[2:], strict=True):
            assert (ours - whole).norm() <= 2**-6 * whole.norm()

    run_ranks(compare, tp=2)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("sizes", [(512, 2), (2, 512)], ids=["inner", "logits"])
def test_wide_tensors_exist_for_one_tile_at_a_time(sizes, recompute):
    def peaks(parallel):
        model, labels = Predictor(*sizes), torch.randint(2, (2, 512))
        x = parallel.split_sequence(torch.randn(2, 512, 4), 1)
        for tile_tokens in (None, 64):
            set_tile_tokens(model, tile_tokens)
            with PeakBytes() as memory:
                _step(model, x, labels, recompute=recompute)
            yield memory.peak

    for whole, tiled in run_ranks(lambda parallel: list(peaks(parallel)), tp=2):
        assert tiled < whole / 8


def test_fsdp_allows_unequal_numbers_of_tiles_unless_it_gathers_for_each():
    def check(parallel):
        length = 3 + 6 * parallel.dp_rank
        model, split_up = parallel.fully_shard(Predictor(7, 5)), Predictor(7, 5)
        x, labels = torch.randn(2, length, 4), torch.randint(5, (2, length))
        expected = _step(model, x, labels)
        set_tile_tokens(model, 4)
        assert_close(_step(model, x, labels)[:2], expected[:2])
        set_tile_tokens(parallel.fully_shard(split_up, [split_up.head]), 4)
        with pytest.raises(ValueError, match="Head is called once per tile"):
            split_up(x, labels)

    run_ranks(check, dp=2, timeout=60)


def test_what_cannot_be_tiled_is_refused():
    with pytest.raises(ValueError, match="tile_tokens=0 must be 1 or more"):
        FeedForward(4, tile_tokens=0)
    with pytest.raises(ValueError, match=r"tile_tokens=2 cannot go with dropout=0\.1"):
        FeedForward(4, dropout=0.1, tile_tokens=2)
    with pytest.raises(ValueError, match="Linear has no FeedForward"):
        set_tile_tokens(nn.Linear(2, 2), 8)
