"""A parallelized model trains like its untouched copy, with what people use for training."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint as checkpointed

from mindspeed_mm import checkpoint, parallelize, stock
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import preload, run_ranks
from tests.stock.pairs import (
    LIBRARIES,
    LLAMA,
    WAN,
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
)

preload(*LIBRARIES, "peft", "torch.distributed.fsdp", "mindspeed_mm.checkpoint._dcp")

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
slow = pytest.mark.slow
both_models = pytest.mark.parametrize("name", [LLAMA, pytest.param(WAN, marks=slow)])


def with_lora(model, dropout=0.0):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(2)
    options = {"r": 2, "init_lora_weights": False, "lora_dropout": dropout}
    if hasattr(model, "generate"):
        targets = ["q_proj", "v_proj", "down_proj"]
        return get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options)
        )
    model.add_adapter(LoraConfig(target_modules=["to_q", "to_v", "proj_out"], **options))
    return model


def with_checkpointing(model, reentrant=False):
    if hasattr(model, "generate"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        model.enable_gradient_checkpointing(
            lambda block, *args: checkpointed(block.__call__, *args, use_reentrant=reentrant)
        )
    return model


@both_models
@pytest.mark.parametrize("lora_first", [pytest.param(True, marks=slow), False])
def test_lora(name, lora_first):
    def check(parallel):
        first, second = (with_lora, parallelize) if lora_first else (parallelize, with_lora)
        model = second(first(built(name)))
        assert_runs_sharded(model, batch(name))
        assert_same_pass(parallel, model, with_lora(built(name)), batch(name))
        backward(model, batch(name))
        with pytest.raises(RuntimeError, match="reduce_gradients"):
            torch.optim.SGD(model.parameters()).step()

    run_ranks(check, cp=3)


@both_models
def test_checkpointed_blocks(name):
    def check(parallel):
        model, untouched = pair(name)
        with_checkpointing(model)
        with no_warning():
            assert_same_pass(parallel, model, untouched, batch(name))

    run_ranks(check, cp=3)


@slow
@both_models
@pytest.mark.parametrize("blocks_too", [False, True])
def test_a_checkpoint_around_the_whole_model(name, blocks_too):
    def check(parallel):
        model, untouched = pair(name)
        model = with_checkpointing(model) if blocks_too else model
        outputs = backward(partial(checkpointed, model, use_reentrant=False), batch(name))
        assert_same(outputs, backward(untouched, batch(name)))
        assert_same_gradients(parallel, model, untouched)

    run_ranks(check, cp=3)


@slow
@both_models
def test_a_recomputation_repeats_the_dropout(name):
    """Torch's masks are not ours, so the reference is a parallelized model on one device."""

    def check(parallel):
        model = with_checkpointing(parallelize(with_lora(built(name), dropout=0.3)))
        alone = parallelize(with_lora(built(name), 0.3), parallel=ParallelContext.single_device())
        outputs = [backward(each, batch(name)) for each in (model, alone)]
        assert_same(*outputs)
        assert_same_gradients(parallel, model, alone)
        assert not torch.allclose(outputs[0][-1], backward(alone.eval(), batch(name))[-1])

    run_ranks(check, cp=3)


def test_other_calls_may_come_between_forward_and_its_recomputation():
    def check(parallel):
        model, untouched = pair(LLAMA)
        inputs = batch(LLAMA)
        layers = model.model.layers
        model.model.layers = nn.ModuleList(map(checkpoint_wrapper, layers))
        loss, _ = noisy_loss(model(**inputs))
        with pytest.warns(stock.ReplicationWarning):
            model.eval().generate(inputs["input_ids"], max_new_tokens=2)
        model.train()
        loss.backward()
        backward(untouched, inputs)
        model.model.layers = layers
        assert_same_gradients(parallel, model, untouched)

    run_ranks(check, cp=3)


@slow
def test_a_rank_without_tokens_joins_the_recomputation():
    def check(parallel):
        model, untouched = pair(LLAMA)
        ids = batch(LLAMA)["input_ids"][:1, :2]
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        assert_same_pass(parallel, with_checkpointing(model), untouched, inputs)

    run_ranks(check, cp=3)


@slow
@both_models
def test_reentrant_checkpointing_is_refused(name):
    def check(_):
        model = with_checkpointing(parallelize(built(name)), reentrant=True)
        with pytest.raises(stock.ShardingError, match="Pass use_reentrant=False"):
            model(**batch(name))

    run_ranks(check, cp=3)


def train(parallel, name, model, optimizer, steps):
    """Each replica has data of its own."""
    for step in steps:
        backward(model, batch(name, seed=10 * step + parallel.dp_rank))
        parallel.reduce_gradients(model)
        optimizer.step()
        optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def assert_trained(model, name, replicas_by_step):
    """Compare the weights with those of one device, which takes the replicas' batches in turn."""
    untouched = built(name)
    optimizer = sgd(untouched)
    for step, replicas in enumerate(replicas_by_step):
        for replica in range(replicas):
            loss, _ = noisy_loss(untouched(**batch(name, seed=10 * step + replica)))
            (loss / replicas).backward()
        optimizer.step()
        optimizer.zero_grad()
    found, wanted = checkpoint.full_state_dict(model), untouched.state_dict()
    assert_same([found[key] for key in wanted], wanted.values())


@both_models
@pytest.mark.parametrize(
    ("wrapper", "checkpointing"),
    [
        ("fully_shard", True),
        pytest.param("fully_shard", False, marks=slow),
        pytest.param("ddp", True, marks=slow),
        pytest.param("ddp", False, marks=slow),
    ],
)
def test_data_parallelism(name, wrapper, checkpointing):
    def check(parallel):
        model = parallelize(built(name))
        model = with_checkpointing(model) if checkpointing else model
        calls = []
        layer = model.get_submodule("model.layers.0.mlp" if name == LLAMA else "blocks.0.ffn")
        layer.register_forward_pre_hook(lambda *_: calls.append(None))
        with no_warning():
            wrapped = getattr(parallel, wrapper)(model)
            train(parallel, name, wrapped, sgd(wrapped), range(3))
        assert len(calls) == 3 * (1 + checkpointing)
        assert_trained(model, name, [2] * 3)

    run_ranks(check, cp=2, dp=2)


@slow
@both_models
def test_lora_on_a_model_that_was_fully_sharded_first(name):
    def check(parallel):
        model = parallelize(parallel.fully_shard(with_lora(with_checkpointing(built(name)))))
        with no_warning():
            assert_runs_sharded(model, batch(name))
            assert_same_pass(parallel, model, with_lora(built(name)), batch(name))

    run_ranks(check, cp=3)


@slow
def test_mixed_precision_under_fully_shard():
    def check(parallel):
        from torch.distributed.fsdp import MixedPrecisionPolicy

        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model, untouched = (parallel.fully_shard(m, mp_policy=policy) for m in pair(LLAMA))
        outputs = [backward(each, batch(LLAMA)) for each in (model, untouched)]
        assert_same(*([x.bfloat16() for x in each] for each in outputs))
        parallel.reduce_gradients(nn.ModuleList([model, untouched]))
        gradients = (checkpoint.full_gradients(each).values() for each in (model, untouched))
        assert_same(*([x.bfloat16() for x in each] for each in gradients))

    run_ranks(check, cp=3)


@slow
@both_models
def test_a_run_resumes_in_another_layout(name, tmp_path):
    def start(parallel):
        model = parallel.fully_shard(parallelize(built(name)))
        train(parallel, name, model, optimizer := sgd(model), [0])
        checkpoint.save(tmp_path / "run", model, optimizer)

    def resume(parallel):
        model = parallelize(built(name, seed=5))
        checkpoint.load(tmp_path / "run", model, optimizer := sgd(model), random_states=False)
        train(parallel, name, model, optimizer, [1])
        assert_trained(model, name, [2, 1])

    run_ranks(start, cp=2, dp=2)
    run_ranks(resume, cp=3)


@slow
@both_models
def test_autocast(name):
    def check(parallel):
        model, untouched = pair(name)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = [each(**batch(name)) for each in (with_checkpointing(model), untouched)]
        (loss, actual), (untouched_loss, expected) = map(noisy_loss, outputs)
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert_same([x.bfloat16() for x in actual], [x.bfloat16() for x in expected])
        torch.autograd.backward([loss, untouched_loss])
        assert_same_gradients(parallel, model, untouched, torch.bfloat16)

    run_ranks(check, cp=3)


@both_models
def test_a_deep_copy_is_a_parallelized_model_of_its_own(name):
    def check(parallel):
        original, untouched = pair(name)
        original(**batch(name))
        model = copy.deepcopy(original)
        for parameter in original.parameters():
            parameter.detach().zero_()
        assert_runs_sharded(model, batch(name))
        assert_same_pass(parallel, model, untouched, batch(name))
        backward(model, batch(name))
        with pytest.raises(RuntimeError, match="reduce_gradients"):
            sgd(model).step()

    run_ranks(check, cp=3)
