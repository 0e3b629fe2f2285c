"""What `parallelize` promises, what it refuses, and what it tells the user."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_mm import parallelize, stock
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import assert_matches_untouched, preload, run_ranks
from tests.stock.pairs import (
    LIBRARIES,
    LLAMA,
    assert_runs_sharded,
    assert_same,
    assert_same_gradients,
    assert_same_pass,
    backward,
    batch,
    built,
    no_warning,
    noisy_loss,
    pair,
    recorded_warnings,
)

preload(*LIBRARIES, "transformers.models.mistral.modeling_mistral")

WIDTH = 12


def attend(x):
    heads = x.unflatten(-1, (6, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def has_no_rule(x):
    return torch.fft.fft(x, dim=1).real


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.before, self.after = mix, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.after(self.mix(self.before(x)))


class Model(nn.Module):
    def __init__(self, mix=attend):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(mix) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return x


def tokens(length=7):
    return torch.randn(2, length, WIDTH)


def test_the_model_keeps_its_identity():
    model = Model()
    before, signature = model.state_dict(keep_vars=True), inspect.signature(model.forward)
    assert parallelize(model) is model and type(model) is Model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert inspect.signature(model.forward) == signature
    assert type(model(tokens())) is torch.Tensor


def test_importing_the_package_imports_no_torch():
    code = "import sys, mindspeed_mm; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tensor_parallelism_is_refused():
    with pytest.raises(ValueError, match=r"tensor_model_parallel_size=2.*use the layers of"):
        run_ranks(lambda _: parallelize(Model()), tp=2)


def test_blocks_and_dim_choose_what_is_sharded():
    def time_first(x):
        assert type(x) is torch.Tensor or x.sharded_dim == 0
        return attend(x.transpose(0, 1)).transpose(0, 1)

    summary = assert_matches_untouched(
        lambda: Model(time_first),
        torch.randn(5, 7, WIDTH),  # the batch is the longer dim
        blocks=lambda model: model.blocks[1:],
        dim=0,
        dtype=torch.float64,
        cp=3,
    )
    assert summary.sharded_modules == ("blocks.1.before", "blocks.1.after")
    assert not summary.gathers_in_blocks


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: parallelize(m, blocks=m.embed), TypeError, "one Linear. Pass a list"),
        (lambda m: parallelize(m, blocks=[m.blocks]), ValueError, "holds a ModuleList"),
        (lambda m: parallelize(m, blocks=["blocks.0"]), ValueError, "holds a str"),
        (lambda m: parallelize(m, blocks=Model().blocks), ValueError, "no submodule"),
        (lambda m: parallelize(m, blocks=[]), ValueError, "no blocks to shard"),
        (lambda m: parallelize(m.embed), ValueError, "Linear has no blocks to shard"),
        (lambda m: parallelize(m, dim="1"), TypeError, "dim='1' must be an int"),
        (lambda m: parallelize(m, dim=3)(tokens()), ValueError, r"dim=3.*Block.*\[2, 7, 12\]"),
        (lambda m: parallelize(parallelize(m)), ValueError, "parallelized already"),
        (lambda m: stock.report(m, tokens()), ValueError, "Model is not parallelized"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Model())


@pytest.mark.parametrize(
    "differing",
    [lambda rank: tokens() + rank, lambda rank: tokens(7 + rank)],
    ids=["value", "size"],
)
def test_different_inputs_raise_on_all_ranks(differing):
    def check(parallel):
        model = parallelize(Model())
        with pytest.raises(ValueError, match="The input x differs between ranks"):
            model(differing(parallel.cp_rank // 2))

    run_ranks(check, cp=3)


def test_different_weights_raise_on_all_ranks():
    def check(parallel):
        model, x = parallelize(Model()), tokens()
        torch.manual_seed(parallel.cp_rank // 2)
        model.blocks[1].after.reset_parameters()
        for _ in range(2):
            with pytest.raises(ValueError, match=r"weight blocks.1.after.bias of Model differs"):
                model(x)

    run_ranks(check, cp=3)


def test_different_generators_among_the_inputs_raise_on_all_ranks():
    class Noisy(Model):
        def forward(self, generator):
            return super().forward(torch.randn(2, 7, WIDTH, generator=generator))

    def check(parallel):
        model = parallelize(Noisy())
        model(torch.Generator().manual_seed(1))
        with pytest.raises(ValueError, match="The input generator differs between ranks"):
            model(torch.Generator().manual_seed(parallel.cp_rank // 2))

    run_ranks(check, cp=3)


@pytest.mark.parametrize("draw", [F.dropout, lambda x: x + torch.randn_like(x)])
def test_a_draw_from_different_seeds_raises_on_all_ranks(draw):
    def check(parallel):
        model, x = parallelize(Model(draw)), tokens()
        model(x)
        torch.manual_seed(parallel.cp_rank // 2)
        with pytest.raises(ValueError, match=r"random.*differ"):
            model(x)

    run_ranks(check, cp=3)


def test_different_seeds_do_no_harm_without_a_draw():
    def check(parallel):
        untouched, inputs = Model(), {"x": tokens()}
        model = parallelize(Model())
        model.load_state_dict(untouched.state_dict())
        torch.manual_seed(parallel.cp_rank)
        with no_warning():
            assert_same_pass(parallel, model, untouched, inputs)

    run_ranks(check, cp=3)


def test_inputs_in_containers_get_their_full_gradients():
    class Nested(Model):
        def forward(self, listed, named):
            return super().forward(listed.pop() + listed[0] * named["pair"][0])

    def gradients(prepare):
        torch.manual_seed(0)
        leaves = [tokens().requires_grad_() for _ in range(3)]
        listed = leaves[:2]
        backward(prepare(Nested()), {"listed": listed, "named": {"pair": (leaves[2], None)}})
        assert len(listed) == 1 and listed[0] is leaves[0]  # the model's edit, and none of ours
        return [x.grad for x in leaves]

    run_ranks(lambda _: assert_same(gradients(parallelize), gradients(lambda m: m)), cp=3)


def test_the_first_gather_warns_once():
    def check(_):
        model = parallelize(Model(has_no_rule))
        with recorded_warnings() as caught:
            for _ in range(2):
                backward(model, {"x": tokens()})
        return [(each.category, str(each.message)) for each in caught]

    line = f"{__file__}:{has_no_rule.__code__.co_firstlineno + 1}"
    for ((category, message),) in run_ranks(check, cp=3):
        assert category is stock.ReplicationWarning
        assert message.startswith(f"fft_fft at {line} cannot run sharded")


def test_a_step_with_unreduced_gradients_raises():
    def check(parallel):
        model = parallelize(Model())
        optimizer = torch.optim.SGD(model.parameters())
        backward(model, {"x": tokens()})
        with pytest.raises(RuntimeError, match="reduce_gradients"):
            optimizer.step()
        parallel.reduce_gradients(model)
        optimizer.step()

    run_ranks(check, cp=3)


def test_the_report_counts_the_bytes():
    def reports(_):
        return [stock.report(parallelize(Model(mix)), tokens(9)) for mix in (attend, has_no_rule)]

    attending, gathering = run_ranks(reports, cp=3)[0]
    own = 2 * 3 * WIDTH * 4  # the bytes of a rank's three tokens
    gather = 2 * own  # to each of the two others
    ulysses = 4 * own * 2 // 3  # query, key, value and output, for the heads of the two others
    assert attending.sent_bytes == 2 * ulysses + gather
    assert not attending.gathers_in_blocks
    assert attending.replicated_modules == ("embed",) and len(attending.sharded_modules) == 4
    (calls,) = gathering.gathers_in_blocks
    assert (calls.operator, calls.calls, calls.sent_bytes) == ("fft_fft", 2, 2 * gather)
    assert f"2 x fft_fft at {calls.line} (gathers inside a block)" in str(gathering)


def wrong_output(x):
    return x if type(x) is torch.Tensor else x * 1.001


def wrong_on_one_rank(x):
    return x * (1.001 if type(x) is not torch.Tensor and get_parallel_context().cp_rank else 1)


def wrong_gradient(x):
    return x if type(x) is torch.Tensor else x.detach() + (x - x.detach()) * 1.001


@pytest.mark.parametrize(
    ("mix", "culprit"),
    [(wrong_output, "output"), (wrong_on_one_rank, "output"), (wrong_gradient, "gradient")],
)
def test_the_check_fails_on_a_wrong_model(mix, culprit):
    with pytest.raises(AssertionError, match=f"(?s)differs from its untouched copy.*{culprit}"):
        assert_matches_untouched(lambda: Model(mix), tokens(), cp=3)


class Shapes(TorchDispatchMode):
    """Records the shape of each tensor that has memory for all of its elements."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and 0 not in x.stride():
                self.seen.add(tuple(x.shape))
        return result


LENGTH, VOCABULARY = 301, 128


def long_batch(kind):
    ids, steps = torch.randint(7, VOCABULARY, (2, LENGTH)), torch.arange(LENGTH)
    return {"input_ids": ids, "labels": ids, "use_cache": False} | {
        "padded": {"attention_mask": (steps < torch.tensor([[LENGTH], [200]])).long()},
        "windowed": {},
        "packed": {"position_ids": torch.stack([steps % 90, steps % 170])},
    }[kind]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (LLAMA, "padded"),
        pytest.param("MistralForCausalLM", "windowed", marks=pytest.mark.slow),
        pytest.param(LLAMA, "packed", marks=pytest.mark.slow),
    ],
)
def test_a_causal_batch_needs_no_dense_mask_and_no_full_logits(name, kind):
    def has_square(shapes):
        return any(sum(size >= LENGTH for size in shape) > 1 for shape in shapes.seen)

    def has_logits(shapes):
        full = 2 * LENGTH * VOCABULARY
        return any(VOCABULARY in s and torch.Size(s).numel() >= full for s in shapes.seen)

    def check(parallel):
        (model, untouched), inputs = pair(name), long_batch(kind)
        outputs, watched = [], (Shapes(), Shapes())
        for each, shapes in zip((model, untouched), watched, strict=True):
            with shapes:
                outputs.append(each(**inputs))
                outputs[-1].loss.backward(retain_graph=True)
        assert list(map(has_square, watched)) == list(map(has_logits, watched)) == [False, True]
        for output in outputs:
            noisy_loss(output)[0].backward()
        assert_same_gradients(parallel, model, untouched)
        assert_same(*([x.loss, stock.replicate(x.logits)] for x in outputs))
        return assert_runs_sharded(model, inputs)

    summary = run_ranks(check, cp=2)[0]
    attention = [each for each in summary.operators if "attention" in each.operator]
    head = 2 * 8 * 4  # the bytes of one head for one position of the batch
    # The other rank gets 2 query heads, 1 key head and 1 value head, and then 2 output heads.
    sent = (151 * (2 + 1 + 1) + 150 * 2) * head
    assert sum(each.sent_bytes for each in attention) == 2 * sent
    assert summary.sent_bytes < 2 * sent + 100


def test_the_logits_beside_a_loss_work_like_any_tensor():
    def uses(model):
        logits = model(**batch(LLAMA)).logits
        tensors = [logits.argmax(-1).float(), logits[:, -1].softmax(-1), logits[1, 3:9]]
        exported = [logits.detach().cpu().numpy(), logits.tolist()]
        return [*stock.replicate(tensors), *map(torch.tensor, exported)]

    run_ranks(lambda _: assert_same(*map(uses, pair(LLAMA))), cp=3)


def test_other_models_of_the_process_are_unaffected():
    def check(parallel):
        other, masks = built(LLAMA), []
        other.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
        )
        before = other(**batch(LLAMA, parallel.cp_rank)).logits
        model = parallelize(built(LLAMA))
        model(**batch(LLAMA))
        with pytest.raises(ValueError, match="exactly one of input_ids"):
            model()
        assert torch.equal(other(**batch(LLAMA, parallel.cp_rank)).logits, before)
        assert type(masks[1]) is torch.Tensor and torch.equal(*masks)

    run_ranks(check, cp=3)


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2).sin()


def test_an_edit_of_an_input_reaches_the_caller_with_its_history():
    def gradient(model):
        leaf = torch.linspace(0, 1, 21).view(7, 3).requires_grad_()
        x = leaf.clone()
        (model(x) * x).sum().backward()
        return leaf.grad

    def run(parallel):
        model = Doubling()
        with pytest.warns(stock.ReplicationWarning, match="mul_"):
            return gradient(parallelize(model, blocks=[model]))

    assert_same(run_ranks(run, cp=3), [gradient(Doubling())] * 3)
