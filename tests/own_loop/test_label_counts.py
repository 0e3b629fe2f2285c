"""A mean that each replica takes alone is noticed, and the remedy gives one device's gradients."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_pretrained, labels_per_replica
from mindspeed_mm.models.common.vocabulary import VocabParallelHead
from mindspeed_mm.testing import run_ranks
from tests.dry_run import counting, real_integers, run_dry
from tests.models.oracle import Oracle

SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Oracle(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, vocab_size=13)), tmp_path_factory)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    config = hf.ViTConfig(**SIZES, image_size=4, patch_size=2, num_labels=3)
    return Oracle(hf.ViTForImageClassification(config), tmp_path_factory)


def text(count):
    """One row with `count` labels that are predicted, and a first one that is not."""
    ids = torch.randint(13, (1, 10), generator=torch.Generator().manual_seed(count))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(10) > count, -100)}


def images(labels):
    generator = torch.Generator().manual_seed(len(labels))
    pixels = torch.randn(len(labels), 3, 4, 4, generator=generator, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.tensor(labels)}


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


@contextmanager
def warnings_seen():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def one_device_gradients(oracle, batch):
    """Take plain torch's loss of our logits, since transformers rounds to float32 on the way."""
    model, inputs = oracle.load(dtype=torch.float64), dict(batch)
    labels = inputs.pop("labels")
    logits = model(**inputs).logits
    if "input_ids" in inputs:
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    elif labels.is_floating_point():
        loss = F.binary_cross_entropy_with_logits(logits, labels.double())
    else:
        loss = F.cross_entropy(logits, labels)
    # A copy, because transformers stores the kind of loss in the config.
    assert_close(loss.float(), copy.deepcopy(oracle.model)(**batch).loss)
    loss.backward()
    return full_gradients(model)


def accumulate_with_the_remedy(parallel, folder, by_replica, shift):
    model, batches = from_pretrained(folder, torch.float64), by_replica[parallel.dp_rank]
    with warnings_seen() as seen:
        count = labels_per_replica((batch["labels"] for batch in batches), shift=shift)
        for batch in batches:
            model(**batch, num_items_in_batch=count).loss.backward()
        parallel.reduce_gradients(model)
    assert not seen
    return full_gradients(model)


def assert_the_remedy_works(oracle, by_replica, shift, **layout):
    expected = one_device_gradients(oracle, joined([b for own in by_replica for b in own]))
    arguments = oracle.folder, by_replica, shift
    for actual in run_ranks(accumulate_with_the_remedy, *arguments, dp=len(by_replica), **layout):
        assert_close(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("counts", "layout"),
    [
        ([[9], [2]], {}),
        ([[9, 0], [2, 5]], {"cp": 2}),
        pytest.param([[9, 1], [0, 0], [2, 5]], {}, marks=pytest.mark.slow),
    ],
)
def test_the_remedy_gives_a_language_model_the_gradients_of_one_device(llama, counts, layout):
    assert_the_remedy_works(llama, [list(map(text, own)) for own in counts], True, **layout)


@pytest.mark.parametrize(
    "labels", [[[0, 2, -100, 1], [1]], [[[0.0, 1.0, 1.0]] * 2, [[1.0, 0.0, 0.0]]]]
)
def test_the_remedy_gives_a_classifier_the_gradients_of_one_device(vit, labels):
    assert_the_remedy_works(vit, [[images(own)] for own in labels], False)


def steps_that_warn(parallel, folder, steps):
    model, warned = from_pretrained(folder), []
    for step, by_replica in enumerate(steps, 1):
        with warnings_seen() as seen:
            model(**by_replica[parallel.dp_rank]).loss.backward()
            parallel.reduce_gradients(model)
        model.zero_grad()
        warned += [(step, str(each.message), each.filename) for each in seen]
    return warned


@pytest.mark.parametrize(
    ("counts", "step", "layout"),
    [([(9, 2)] * 4, 1, {"tp": 2}), ([(5, 5), (3, 3), (2, 9), (4, 4)], 4, {})],
    ids=["at_once", "between_two_checks"],
)
def test_unequal_counts_warn_once_on_every_rank(llama, counts, step, layout):
    steps = [list(map(text, pair)) for pair in counts]
    for [(when, message, file)] in run_ranks(steps_that_warn, llama.folder, steps, dp=2, **layout):
        assert (when, file) == (step, __file__)
        assert "from 2 to 9 labels" in message and "labels_per_replica" in message


@pytest.mark.parametrize("labels", [([0, 1, 2], [1]), ([0, 1, 2], [-100, 1, -100])])
def test_a_classifier_with_a_short_batch_or_ignored_labels_warns(vit, labels):
    for [(_, message, _)] in run_ranks(steps_that_warn, vit.folder, [[*map(images, labels)]], dp=2):
        assert "from 1 to 3 labels" in message


def test_a_users_own_head_warns_and_takes_the_remedy():
    x, labels = torch.randn(2, 10, 4, dtype=torch.float64), joined([text(9), text(2)])["labels"]

    def train(parallel):
        head, own = VocabParallelHead(4, 13).double(), parallel.dp_rank
        head.loss(x[own], labels[own]).backward()
        with pytest.warns(UserWarning, match="from 3 to 10 labels"):
            parallel.reduce_gradients(head)
        head.zero_grad()
        count = labels_per_replica(labels[own], shift=False)
        head.loss(x[own], labels[own], num_items=count).backward()
        parallel.reduce_gradients(head)
        loss = F.cross_entropy(F.linear(x, head.weight).flatten(0, 1), labels.flatten())
        assert_close(head.weight.grad, *torch.autograd.grad(loss, head.weight), rtol=0, atol=1e-12)

    run_ranks(train, dp=2)


def test_validation_and_weighted_means_get_no_warning(llama):
    expected = one_device_gradients(llama, joined([text(9), text(2)]))

    def train(parallel, folder):
        model, count = from_pretrained(folder, torch.float64), (9, 2)[parallel.dp_rank]
        with warnings_seen() as seen:
            with torch.no_grad():
                model(**text(count))
            model(**text(count))  # a validation that forgot no_grad
            model(**text(5)).loss.backward()
            parallel.reduce_gradients(model)
            model.zero_grad()
            parallel.token_mean(model(**text(count)).loss, torch.tensor(count)).backward()
            parallel.reduce_gradients(model)
        assert not seen
        return full_gradients(model)

    for actual in run_ranks(train, llama.folder, dp=2):
        assert_close(actual, expected, rtol=0, atol=1e-12)


def test_only_a_check_waits_for_the_device(llama):
    def waits_by_step(parallel, folder):
        model, waits = from_pretrained(folder), []
        batch = {name: x.to(parallel.device) for name, x in text(5).items()}
        for _ in range(7):
            with real_integers():
                loss = model(**batch).loss
            with counting() as counts:
                loss.backward()
                parallel.reduce_gradients(model)
            model.zero_grad()
            waits.append(len(counts.device_waits))
        return waits

    for waits in run_dry(waits_by_step, llama.folder, dp=2):
        assert waits[1] > 0 and waits[4:] == [0, 0, 0]


def test_labels_that_cannot_be_counted_raise_on_every_rank():
    def count(parallel):
        labels = text(3)["labels"]
        with pytest.raises(ValueError, match=r"\[10\] torch.int64.*shift=False"):
            labels_per_replica(labels[0] if parallel.dp_rank else labels)
        with pytest.raises(TypeError, match="labels holds a dict"):
            labels_per_replica([text(3)] if parallel.dp_rank else labels)
        assert labels_per_replica(text(0)["labels"]) > 0  # so that the loss is 0, and not NaN

    run_ranks(count, dp=2)
