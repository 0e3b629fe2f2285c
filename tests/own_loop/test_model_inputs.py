"""A model's entry raises on every rank if the ranks of a replica make different calls."""

import inspect
import os
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models._registry import ARCHITECTURES
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks
from tests.dry_run import counting, run_dry
from tests.dry_run.test_families import BATCHES
from tests.models import test_diffusers_pipelines as pipelines
from tests.planning.workloads import CASES

LLAMA, WAN = "LlamaForCausalLM", "WanTransformer3DModel"
IDS = torch.randint(100, (4, 6), generator=torch.Generator().manual_seed(0))


def build(architecture):
    return from_config(CASES[architecture][0], architecture=architecture)


def batch_for(architecture):
    def widened(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

    return {name: widened(x) for name, x in BATCHES[architecture]().items()}


def changed(x):
    if not torch.is_tensor(x):
        return not x
    return x.flatten().roll(1).view_as(x)


def differs(name):
    return pytest.raises(ValueError, match=f"input {name} differs between ranks.*data loader")


@torch.no_grad()
def make_wrong_calls(parallel, architecture):
    model, batch = build(architecture), batch_for(architecture)

    def call(on_the_last_rank):
        return model(**(on_the_last_rank if parallel.groups.stage.rank else batch))

    for name, value in batch.items():
        with differs(name):
            call(batch | {name: changed(value)})
    with pytest.raises(TypeError, match=f"{architecture}.*unexpected keyword argument 'use_cache'"):
        call(batch | {"use_cache": False})
    first = next(iter(inspect.signature(model.forward).parameters.values()))
    with pytest.raises((TypeError, ValueError), match=first.name):
        call({name: x for name, x in batch.items() if name != first.name})
    with differs(first.name):
        call(batch | {first.name: "a text"})

    return call(batch)[0]  # the ranks are still in step


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_input_of_every_family_is_named(architecture):
    first, last = run_ranks(make_wrong_calls, architecture, cp=2, always_compare_inputs=True)
    assert_close(first, last)


@pytest.mark.parametrize("architecture", ["SiglipModel", "SmolVLMForConditionalGeneration"])
def test_a_model_with_towers_sends_one_message(architecture):
    @torch.no_grad()
    def count(parallel):
        model, batch = build(architecture), batch_for(architecture)
        model(**batch), model(**batch)
        with mock.patch.object(parallel, "gather_reports", wraps=parallel.gather_reports) as spy:
            model(**batch)
        return spy.call_count

    assert run_ranks(count, cp=2) == [1, 1]


def test_options_of_a_language_model_are_compared_in_every_call():
    def call(parallel):
        model, rank = build(LLAMA), parallel.tp_rank
        for _ in range(2):
            with differs("logits_to_keep"):
                model(IDS, logits_to_keep=-rank)
            with differs("logits_to_keep"):
                model(IDS, logits_to_keep=torch.tensor([rank]))
            with differs("num_items_in_batch"):
                model(IDS, labels=IDS, num_items_in_batch=7.5 + rank)
            with differs("input_ids"):
                model(IDS + 1000 * rank)  # outside the vocabulary
            with pytest.raises(TypeError, match="too many positional arguments"):
                model(IDS, *[None] * 3 * rank)
        with pytest.raises(ValueError, match="logits_to_keep=-1 must be"):
            model(IDS, logits_to_keep=-1)
        # The same call in other words
        model(IDS) if rank else model(input_ids=IDS, attention_mask=None, logits_to_keep=0)
        model(IDS, labels=IDS, num_items_in_batch=20.0 if rank else 20)

    run_ranks(call, tp=2)


@pytest.mark.parametrize(("always", "expected"), [(False, [1, 2, 4]), (True, [1, 2, 3, 4, 5])])
def test_floats_are_sampled_unless_the_setting_asks_for_every_call(always, expected):
    @torch.no_grad()
    def calls_that_raise(parallel):
        model, pixels, raised = build("ViTModel"), batch_for("ViTModel")["pixel_values"], []
        model.layers = type(model.layers)()  # only the model's entry can notice
        for call in range(1, 6):
            try:
                model(pixels + parallel.cp_rank, interpolate_pos_encoding=True)
            except ValueError:
                raised.append(call)
        return raised

    assert run_ranks(calls_that_raise, cp=2, always_compare_inputs=always) == [expected] * 2


def test_floats_may_differ_by_rounding_and_replicas_by_anything():
    def call(parallel):
        model = build(WAN)
        torch.manual_seed(parallel.dp_rank)
        batch = batch_for(WAN)
        batch["encoder_hidden_states"] *= 1 + 1e-6 * parallel.cp_rank
        return model(**batch).sample.detach()

    first, second, third, _ = run_ranks(call, cp=2, dp=2)
    assert torch.equal(first, second) and not torch.allclose(first, third)


def test_images_for_generation_are_compared():
    def call(parallel, architecture, names):
        model, batch = build(architecture), batch_for(architecture)
        batch["pixel_values"] += parallel.tp_rank
        with differs("pixel_values"):
            model.encode_images(*(batch[name] for name in names))

    run_ranks(call, "Qwen2_5_VLForConditionalGeneration", ["pixel_values", "image_grid_thw"], tp=2)
    run_ranks(call, "SmolVLMForConditionalGeneration", ["pixel_values"], tp=2)


def test_a_pipeline_needs_a_generator_with_one_seed(tmp_path):
    pipeline, request = pipelines.text_to_video()
    pipeline.transformer.save_pretrained(tmp_path)
    expected = pipelines.generate(pipeline, request)

    def generate(parallel):
        torch.manual_seed(parallel.cp_rank)  # as in processes that nobody has seeded
        pipeline.transformer = from_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"hidden_states differs between ranks.*generator"):
            pipeline(**request, height=16, width=48, num_inference_steps=2)
        return pipelines.generate(pipeline, request)

    for actual in run_ranks(generate, cp=2):
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_loader_must_be_sharded_over_the_replicas():
    def train(parallel):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        model = build(LLAMA)
        launched = {"WORLD_SIZE": "2", "RANK": str(parallel.cp_rank), "MASTER_ADDR": "127.0.0.1"}
        with mock.patch.dict(os.environ, launched, OMP_NUM_THREADS="1"):
            try:
                ids = next(iter(Accelerator(cpu=True).prepare(DataLoader(IDS, batch_size=2))))
            finally:
                AcceleratorState._reset_state(reset_partial_state=True)
        with differs("input_ids"):
            model(ids, labels=ids)
        sampler = DistributedSampler(IDS, parallel.dp_size, parallel.dp_rank, shuffle=False)
        ids = next(iter(DataLoader(IDS, batch_size=2, sampler=sampler)))
        return model(ids, labels=ids).loss.item()

    torch.manual_seed(0)
    alone = from_config(
        CASES[LLAMA][0], architecture=LLAMA, parallel=ParallelContext.single_device()
    )
    assert run_ranks(train, cp=2) == pytest.approx([alone(IDS[:2], labels=IDS[:2]).loss.item()] * 2)


def test_only_a_sampled_call_waits_for_the_device():
    @torch.no_grad()
    def waits_by_call(parallel):
        model, waits = from_config(CASES[WAN][0], torch.bfloat16), []
        batch = {name: x.to(parallel.device) for name, x in BATCHES[WAN]().items()}
        for _ in range(5):
            with counting() as counts:
                model(**batch)
            waits.append(len(counts.device_waits))
        return waits

    for waits in run_dry(waits_by_call, cp=2):
        assert waits[2] == waits[4] == waits[3] - len(BATCHES[WAN]())


@pytest.mark.slow
def test_every_family_has_its_own_room_for_compiled_graphs():
    with torch._dynamo.config.patch(recompile_limit=1):
        for architecture in ("ViTModel", "SiglipVisionModel"):
            model, batch = build(architecture), batch_for(architecture)
            compiled = torch.compile(model, fullgraph=True, backend="eager")
            assert_close(compiled(**batch)[0], model(**batch)[0])
