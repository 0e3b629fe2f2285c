from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.models.common.blocks import MLP, FinalLayer, ModulateDiT, T2IFinalLayer
from mindspeed_mm.models.common.chunkloss import (
    ChunkLoss,
    calculate_lm_loss,
    chunk_loss,
    fixed_cross_entropy,
)
from mindspeed_mm.testing import assert_matches_one_device, run_ranks


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(actual, expected, leaves):
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (actual, expected)))


def weights_of(layer, *modules, more=()):
    """Randomise a layer, whose keys must be those of `modules` and `more`."""
    keys = {f"{name}.{kind}" for name in modules for kind in ("weight", "bias")}
    assert set(layer.state_dict()) == keys | set(more)
    return {name: nn.init.normal_(p) for name, p in layer.double().named_parameters()}


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].flatten(1).T + weights[f"{name}.bias"]


def normed(x, eps=1e-6):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("sharded", [False, True])
def test_mlp_follows_its_formula(sharded):
    layer, x = MLP(6, 9, 4, nn.Tanh, nn.LayerNorm, enable_tensor_parallel=sharded), draw(5, 2, 6)
    w = weights_of(layer, "fc1", "norm", "fc2")
    inner = normed(linear(w, "fc1", x).tanh(), 1e-5) * w["norm.weight"] + w["norm.bias"]
    assert_same(layer(x), linear(w, "fc2", inner), [x, *w.values()])


def test_mlp_takes_convolutions_and_pairs():
    layer, x = MLP(6, 9, use_conv=True), draw(2, 6, 3, 5)
    w = weights_of(layer, "fc1", "fc2")
    expected = linear(w, "fc2", F.gelu(linear(w, "fc1", x.movedim(1, -1)))).movedim(-1, 1)
    assert_same(layer(x), expected, [x, *w.values()])
    layer = MLP(6, bias=(True, False), drop=(0.1, 0.2))
    assert (layer.fc2.bias, layer.drop1.p, layer.drop2.p) == (None, 0.1, 0.2)
    with pytest.raises(ValueError, match="use_conv=True cannot go with"):
        MLP(6, use_conv=True, enable_tensor_parallel=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_modulation_follows_its_formula_and_resets_to_zero(sharded):
    layer, x = ModulateDiT(5, 3, nn.SiLU, sharded), draw(2, 5)
    assert not any(p.any() for p in layer.parameters())
    w = weights_of(layer, "linear")
    assert_same(layer(x), linear(w, "linear", x * x.sigmoid()), [x, *w.values()])
    layer.linear.reset_parameters()
    assert not layer(x).any()
    assert ModulateDiT(5, 3, nn.SiLU, sharded, zero_initialize=False).linear.weight.any()


def test_final_layer_follows_its_formula():
    layer, x, c = FinalLayer(7, 4, 3), draw(2, 5, 7), draw(2, 7)
    w = weights_of(layer, "linear", "adaLN_modulation.1")
    both = linear(w, "adaLN_modulation.1", c * c.sigmoid())[:, None]
    expected = linear(w, "linear", normed(x) * (1 + both[..., 7:]) + both[..., :7])
    assert_same(layer(x, c), expected, [x, c, *w.values()])


def test_t2i_final_layer_follows_its_formula():
    layer, x, t, t0 = T2IFinalLayer(7, 4, 3), draw(2, 15, 7), draw(2, 7), draw(2, 7)
    w = weights_of(layer, "linear", more=["scale_shift_table"])

    def modulated(x, t):
        shift, scale = w["scale_shift_table"]
        return normed(x) * (1 + scale + t[:, None]) + shift + t[:, None]

    assert_same(layer(x, t), linear(w, "linear", modulated(x, t)), [x, t, *w.values()])
    frames = torch.tensor([[True, False, True], [False, False, True]])
    tokens = frames[:, torch.arange(15) // 5, None]
    for mask in (frames, tokens.double()):
        mixed = torch.where(tokens, modulated(x, t), modulated(modulated(x, t), t0))
        assert_same(layer(x, t, mask, t0, 3, 5), linear(w, "linear", mixed), [x, t0, *w.values()])
    with pytest.raises(ValueError, match="T=3 frames of S=4"):
        layer(x, t, frames, t0, 3, 4)


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2},
        pytest.param({"tp": 2, "cp": 2}, marks=pytest.mark.slow),
        pytest.param({"tp": 2, "sequence_parallel": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_blocks_match_one_device(layout):
    def check(_):
        match = partial(assert_matches_one_device, dtype=torch.float64, perturb=0.3)
        x, c = torch.randn(11, 2, 5), torch.randn(2, 5)
        for sharded in (True, False):
            mlp = partial(MLP, 5, 7, 4, nn.GELU, nn.LayerNorm, True, 0.3, False, sharded)
            match(mlp, x, 0)
            match(partial(mlp, sequence_dim=1), x.transpose(0, 1), 1)
            match(partial(mlp, enable_tp_sp=False), x, {0: (0, "cp")})
            match(partial(mlp, whole=True), c)
            match(partial(ModulateDiT, 5, 3, nn.SiLU, sharded), c)
        match(partial(MLP, 5, 7, drop=0.3, use_conv=True), torch.randn(2, 5, 9, 3), 2)
        for head in (FinalLayer, T2IFinalLayer):
            match(partial(head, 5, 4, 3), (x.transpose(0, 1), c), 1)

    run_ranks(check, **layout)


@pytest.mark.parametrize(
    ("alpha", "reduction"),
    [(None, None), (torch.tensor(7.0), "sum"), (7, "none"), (torch.tensor([3.0, 5.0]), "none")],
)
def test_chunk_loss_follows_its_formula(alpha, reduction):
    leaves = x, weight, bias = draw(2, 11, 5), draw(13, 5), draw(13)
    labels = torch.randint(13, (2, 11))
    labels[0, :6] = -100
    options = {"alpha": alpha, "reduction": reduction}
    chunks = [{"shift_labels": part, **options} for part in labels.split(4, 1)]
    for loss in (chunk_loss, ChunkLoss.apply):
        picked = (x @ weight.T + bias).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])
        by_sample = -(picked[..., 0] * (labels >= 0)).sum(1)
        expected = (by_sample / (1 if alpha is None else alpha)).sum()
        assert_same(loss(x, weight, bias, calculate_lm_loss, chunks, 4), expected, leaves)


def test_chunk_loss_keeps_no_logits_and_reads_no_values():
    x, weight = (torch.empty(s, device="meta", requires_grad=True) for s in [(2, 8, 5), (13, 5)])
    chunks = [{"shift_labels": torch.empty(2, 4, dtype=torch.long, device="meta")}] * 2
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = chunk_loss(x, weight, None, calculate_lm_loss, chunks, 4)
    assert (8, 13) not in [t.shape for t in saved]
    loss.backward()


def test_the_losses_refuse_what_does_not_fit():
    logits, labels = draw(6, 13), torch.arange(6)
    with pytest.raises(ValueError, match="has 2 entries, but 11 positions make 3 chunks"):
        chunk_loss(draw(2, 11, 5), draw(13, 5), None, calculate_lm_loss, [{}, {}], 4)
    with pytest.raises(ValueError, match="reduction='mean'"):
        fixed_cross_entropy(logits, labels, reduction="mean")
    with pytest.raises(ValueError, match=r"alpha has the shape \[2\]"):
        fixed_cross_entropy(logits, labels, torch.ones(2))
    smoothed = F.cross_entropy(logits, labels, label_smoothing=0.1)
    assert_close(fixed_cross_entropy(logits, labels, 6, label_smoothing=0.1), smoothed)
